// What the page gets from the command. `admin/overview` and `cli/ui/traffic.rs` define the fields.

/** A time in the form of RFC 3339, by the node's clock. */
type Time = string;
type ByTier = Record<string, number>;

interface Overview {
  time: Time;
  node: string;
  pool: string | null;
  peersEnabled: boolean;
  findings: Finding[];
  nodes: Member[];
  addresses: FloatingIp[];
  problems: { service: string; text: string }[];
  ejections: Ejection[];
  incidents: Incident[];
}

interface Finding {
  severity: "error" | "warning";
  kind: string;
  text: string;
  since: Time | null;
  detail: string;
  service: string | null;
}

interface Member {
  name: string;
  address: string | null;
  since: Time | null;
  health: "healthy" | "unhealthy" | "running" | "noAnswer" | "noAgent" | "down" | "unheard";
  version: string | null;
  holds: string[];
  ejected: number;
  summary: Summary | null;
}

interface Summary {
  source: string;
  dataAgeSeconds: number | null;
  offline: { since: Time | null } | null;
  connections: ByTier;
}

interface FloatingIp {
  address: string;
  node: string | null;
  services: string[];
  conflict: string | null;
}

interface Ejection {
  backend: string;
  service: string | null;
  node: string | null;
  degraded: boolean;
  cause: string;
  reportedBy: string[];
}

interface Incident {
  kind: string;
  subject: string;
  text: string;
  since: Time;
  until: Time | null;
  times: number;
  reportedBy: string[];
}

interface Service {
  name: string;
  frontend: string;
  frontends: number;
  backends: number;
  fingerprint?: number;
  tiers: string[];
  connections: ByTier;
}

/** What the reader has chosen to see. */
interface Choices {
  filter: string;
  /** The text of `explain` for each Service that is open. */
  explanations: Map<string, string>;
  /** The titles of the lists that are shown in full. */
  expanded: Set<string>;
}
