//! Adds headings and examples to the `--help` text that clap makes from `flags`.

use clap::{Arg, CommandFactory};

use super::flags::Command;

/// The headings in the order in which they are printed, each with its flags. A flag that is not
/// listed stays under "Options".
const HEADINGS: [(&str, &str); 10] = [
    ("This node", "node-name pool-label cluster-name"),
    ("Source of Services", "kubeconfig api-server manifests"),
    (
        "Which Services to serve",
        "service-proxy-name nodeport-addresses external-ip-ranges headless-ports",
    ),
    (
        "Choice of backends",
        "default-locality backend-health stable-pod-addresses kubernetes-backend",
    ),
    ("Peers", "peer-key-file peers-without-pool peer-port"),
    ("The pool's addresses", "pool-address-hosts default-load-balancer announce-ranges"),
    ("Datapath", "socket-scope packet-path flow-cache follow-udp"),
    ("Capacities", "max-frontends max-backends max-affinity max-flows"),
    ("Monitoring", "healthz-bind-address metrics-bind-address metrics-names log-level log-format"),
    ("Paths", "state-dir pin-dir cgroup runtime-socket"),
];

struct Example {
    purpose: &'static str,
    /// The words after `nearside`. The first one is the command whose help shows the example.
    words: &'static str,
    /// Whether `nearside --help` shows it too.
    is_common: bool,
}

const fn common(purpose: &'static str, words: &'static str) -> Example {
    Example { purpose, words, is_common: true }
}

const fn example(purpose: &'static str, words: &'static str) -> Example {
    Example { purpose, words, is_common: false }
}

const EXAMPLES: &[Example] = &[
    common("See whether this machine can run nearside", "check"),
    common(
        "Serve this node's Services",
        "run --node-name shop-1 --kubeconfig /etc/nearside/kubeconfig",
    ),
    example(
        "Serve Services from files, and prefer near endpoints",
        "run --node-name shop-1 --manifests /etc/nearside --default-locality node,pool,any",
    ),
    example(
        "Let Prometheus scrape the agent, and tell it the pool's name",
        "run --node-name shop-1 --metrics-bind-address 0.0.0.0:10249 --metrics-names pool",
    ),
    example(
        "Write the statuses for agents with the same flag",
        "controller --pool-address-hosts 240-243",
    ),
    example(
        "See what a node would serve from these files",
        "plan --node-name shop-1 --manifests ./manifests",
    ),
    common("See whether the agent is healthy, and what has gone wrong", "status"),
    example("Get the same for a script", "status -o json"),
    common("See every node of the pool, and what is wrong", "status --pool"),
    common("Draw the pool on a page for a browser", "ui"),
    common("See where a Service's traffic goes, and why", "explain web -n shop"),
    example("Name it as a client does", "explain web.shop.svc.cluster.local"),
    example("Find the Service behind a NodePort", "explain 30080"),
    example("Probe and list all of its endpoints", "explain shop/web --probe --all"),
    example("List every frontend with its connection counts", "services"),
    example("List the frontends that lead to one pod", "services 10.244.1.2"),
    example("List one Service's connections on the packet path", "flows shop/web"),
    common("Watch the next ten connections to a Service", "trace shop/web --count 10"),
    example("Watch everything at one port, as lines of JSON", "trace 53/udp -o json"),
    example("Take nearside off every node", "retire --daemonset kube-system/nearside"),
    example("Give the peers a key", "create-peer-key --secret kube-system/nearside-peers"),
    example("Print the completions for bash", "completions bash"),
    example("Take nearside off this node, once its agent has stopped", "cleanup"),
];

pub fn command() -> clap::Command {
    Command::command().after_help(examples(|example| example.is_common)).mut_subcommands(
        |command| {
            let is_own =
                |example: &Example| example.words.split(' ').next() == Some(command.get_name());
            let examples = examples(is_own);
            with_headings(command).after_help(examples)
        },
    )
}

/// clap prints the headings in the order of their first flags, and `mut_arg` moves a flag to the
/// end.
fn with_headings(mut command: clap::Command) -> clap::Command {
    for (heading, flags) in HEADINGS {
        for flag in flags.split(' ') {
            let found = command.get_arguments().find(|arg| arg.get_long() == Some(flag));
            if let Some(id) = found.map(Arg::get_id).cloned() {
                command = command.mut_arg(id, |arg| arg.help_heading(heading));
            }
        }
    }
    command
}

fn examples(is_shown: impl Fn(&Example) -> bool) -> String {
    let shown = EXAMPLES.iter().filter(|example| is_shown(example));
    let shown =
        shown.map(|Example { purpose, words, .. }| format!("  # {purpose}\n  nearside {words}"));
    format!("Examples:\n{}", Vec::from_iter(shown).join("\n\n"))
}

#[cfg(test)]
mod tests {
    use clap::FromArgMatches;

    use super::*;

    #[test]
    fn every_command_has_examples_and_each_one_parses() {
        let mut all = Vec::from_iter(command().get_subcommands().cloned());
        all.push(command());
        for mut one in all {
            let help = one.render_help().to_string();
            let lines = Vec::from_iter(help.lines().filter(|line| line.starts_with("  nearside ")));
            assert!(!lines.is_empty(), "{} has no example", one.get_name());
            for line in lines {
                let matches = command().try_get_matches_from(line.split_whitespace());
                let parsed = matches.and_then(|matches| Command::from_arg_matches(&matches));
                parsed.unwrap_or_else(|error| panic!("{line}: {error}"));
            }
        }
    }

    #[test]
    fn the_headings_list_the_agents_flags_and_no_others() {
        let command = command();
        let flags = command.find_subcommand("run").unwrap().get_arguments();
        let (grouped, plain): (Vec<_>, Vec<_>) =
            flags.partition(|arg| arg.get_help_heading().is_some());
        assert_eq!(Vec::from_iter(plain.into_iter().flat_map(Arg::get_long)), ["disabled"]);
        let listed = HEADINGS.iter().flat_map(|(_, flags)| flags.split(' '));
        assert!(listed.eq(grouped.into_iter().flat_map(Arg::get_long)));
    }
}
