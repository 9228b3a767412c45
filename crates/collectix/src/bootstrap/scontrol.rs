//! Asks Slurm's controller for the address of a node.

use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;

/// `scontrol` retries for much longer than this if the controller is down.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The node's `NodeAddr`, which is an address or another name. Returns nothing if `scontrol` is missing or fails.
pub(super) fn node_address(node: &str) -> Option<String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
    let mut command = Command::new("scontrol");
    command.args(["--oneliner", "show", "node", node]).stdin(Stdio::null()).kill_on_drop(true);
    let output =
        runtime.block_on(async { tokio::time::timeout(TIMEOUT, command.output()).await }).ok()?.ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    text.split_whitespace().find_map(|field| field.strip_prefix("NodeAddr=")).map(String::from)
}
