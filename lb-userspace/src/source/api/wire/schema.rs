//! The protobuf field numbers and JSON names of the fields that `source::decode` reads. The numbers
//! are those of the `generated.proto` files in `k8s.io/api` and `k8s.io/apimachinery`.
//!
//! Any field that is not listed here is skipped, so a field that the decoder starts to read must be
//! added here too.

use Type::{Flag, Integer, Message, Repeated, Text, TextMap, Time};

use crate::cluster::Kind;

pub type Schema = &'static [(u64, &'static str, Type)];

#[derive(Clone, Copy)]
pub enum Type {
    Text,
    Integer,
    Flag,
    Time,
    TextMap,
    Message(Schema),
    Repeated(&'static Type),
}

pub fn of(kind: Kind) -> Schema {
    match kind {
        Kind::Service => SERVICE,
        // The API server sends custom resources only as JSON.
        Kind::Import => &[],
        Kind::ServiceCidr => SERVICE_CIDR,
        Kind::Slice => SLICE,
        Kind::Node => NODE,
    }
}

pub const TIME: Schema = &[(1, "seconds", Integer)];
pub const LIST_META: Schema =
    &[(1, "selfLink", Text), (2, "resourceVersion", Text), (3, "continue", Text)];
pub const STATUS: Schema = &[
    (3, "message", Text),
    (5, "details", Message(&[(5, "retryAfterSeconds", Integer)])),
    (6, "code", Integer),
];

const METADATA: Type = Message(&[
    (1, "name", Text),
    (3, "namespace", Text),
    (5, "uid", Text),
    (6, "resourceVersion", Text),
    (8, "creationTimestamp", Time),
    (9, "deletionTimestamp", Time),
    (11, "labels", TextMap),
    (12, "annotations", TextMap),
]);

const SERVICE: Schema = &[
    (1, "metadata", METADATA),
    (2, "spec", Message(SERVICE_SPEC)),
    (3, "status", Message(&[(1, "loadBalancer", Message(&[(1, "ingress", Repeated(&INGRESS))]))])),
];
const SERVICE_SPEC: Schema = &[
    (1, "ports", Repeated(&SERVICE_PORT)),
    (3, "clusterIP", Text),
    (4, "type", Text),
    (5, "externalIPs", Repeated(&Text)),
    (7, "sessionAffinity", Text),
    (8, "loadBalancerIP", Text),
    (9, "loadBalancerSourceRanges", Repeated(&Text)),
    (11, "externalTrafficPolicy", Text),
    (12, "healthCheckNodePort", Integer),
    (14, "sessionAffinityConfig", Message(&[(1, "clientIP", CLIENT_IP)])),
    (18, "clusterIPs", Repeated(&Text)),
    (21, "loadBalancerClass", Text),
    (22, "internalTrafficPolicy", Text),
];
const SERVICE_PORT: Type = Message(&[
    (1, "name", Text),
    (2, "protocol", Text),
    (3, "port", Integer),
    (4, "targetPort", Message(&[(2, "intVal", Integer)])),
    (5, "nodePort", Integer),
    (6, "appProtocol", Text),
]);
const CLIENT_IP: Type = Message(&[(1, "timeoutSeconds", Integer)]);
const INGRESS: Type = Message(&[
    (1, "ip", Text),
    (2, "hostname", Text),
    (3, "ipMode", Text),
    (4, "ports", Repeated(&Message(&[(1, "port", Integer), (2, "protocol", Text)]))),
]);

const SERVICE_CIDR: Schema =
    &[(1, "metadata", METADATA), (2, "spec", Message(&[(1, "cidrs", Repeated(&Text))]))];

const SLICE: Schema = &[
    (1, "metadata", METADATA),
    (2, "endpoints", Repeated(&ENDPOINT)),
    (3, "ports", Repeated(&SLICE_PORT)),
    (4, "addressType", Text),
];
const SLICE_PORT: Type = Message(&[
    (1, "name", Text),
    (2, "protocol", Text),
    (3, "port", Integer),
    (4, "appProtocol", Text),
]);
const ENDPOINT: Type = Message(&[
    (1, "addresses", Repeated(&Text)),
    (
        2,
        "conditions",
        Message(&[(1, "ready", Flag), (2, "serving", Flag), (3, "terminating", Flag)]),
    ),
    (4, "targetRef", Message(&[(1, "kind", Text), (3, "name", Text), (4, "uid", Text)])),
    (6, "nodeName", Text),
    (7, "zone", Text),
    (8, "hints", Message(&[(1, "forZones", Repeated(&NAMED)), (2, "forNodes", Repeated(&NAMED))])),
]);
const NAMED: Type = Message(&[(1, "name", Text)]);

const NODE: Schema = &[
    (1, "metadata", METADATA),
    (
        2,
        "spec",
        Message(&[
            (4, "unschedulable", Flag),
            (5, "taints", Repeated(&Message(&[(1, "key", Text)]))),
        ]),
    ),
    (3, "status", Message(NODE_STATUS)),
];
const NODE_STATUS: Schema = &[
    (4, "conditions", Repeated(&NODE_CONDITION)),
    (5, "addresses", Repeated(&Message(&[(1, "type", Text), (2, "address", Text)]))),
    (7, "nodeInfo", Message(&[(3, "bootID", Text)])),
];
const NODE_CONDITION: Type = Message(&[
    (1, "type", Text),
    (2, "status", Text),
    (3, "lastHeartbeatTime", Time),
    (4, "lastTransitionTime", Time),
]);
