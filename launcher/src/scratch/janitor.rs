//! Kills the shards and removes their directory when the launcher lets go of it, or is itself killed.
//! The shards cannot be relied on for that, as one may be stopped or hung.

use std::path::Path;
use std::process::Stdio;
use tokio::io::{copy, sink};
use tokio::process::{ChildStdin, ChildStdout, Command};

/// It detaches, so that it outlives even a launcher that is killed with all its children.
const SCRIPT: &str = r#"
trap '' HUP INT TERM
exec 3<&0
{ read -r _ <&3; for group; do kill -s KILL -- "-$group"; done; rm -rf -- "$0"; } &
"#;

pub struct Janitor {
    lifeline: ChildStdin,
    /// Closes when it has ended.
    stdout: ChildStdout,
}

impl Janitor {
    /// There is none without a shell, nor for a container's first process, whose end is the end of all.
    pub fn hire(scratch: &Path, groups: impl Iterator<Item = u32>) -> Option<Self> {
        if std::process::id() == 1 {
            return None;
        }
        let mut shell = Command::new("/bin/sh")
            .args(["-c", SCRIPT])
            .arg(scratch)
            .args(groups.map(|group| group.to_string()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .ok()?;
        let janitor = Self { lifeline: shell.stdin.take()?, stdout: shell.stdout.take()? };
        tokio::spawn(async move { shell.wait().await });
        Some(janitor)
    }

    pub async fn clean_up(mut self) {
        drop(self.lifeline);
        _ = copy(&mut self.stdout, &mut sink()).await;
    }
}
