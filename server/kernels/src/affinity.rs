//! Pins each thread to one physical core, and moves its weights to that core's NUMA node.
//!
//! All of this only saves time, so any call that the system refuses is ignored. The move has never
//! run on a machine with several nodes.

use std::fs;
use std::path::Path;

const PAGE: usize = 4096;

/// One physical core: its NUMA node and its logical CPUs.
#[derive(Clone, Debug, PartialEq)]
pub struct Core {
    node: i32,
    cpus: Vec<usize>,
}

impl Core {
    /// Returns a core for each thread of shard `rank`. It returns none unless the shards together
    /// have a thread for each core or each logical CPU that they may use, since other processes may
    /// need the rest.
    pub fn of_shard(threads: usize, rank: usize, shards: usize) -> Vec<Core> {
        let assigned =
            assign_cores(&allowed_cpus(), Path::new("/sys/devices/system/cpu"), threads * shards);
        assigned.into_iter().skip(rank * threads).take(threads).collect()
    }

    /// Pins the calling thread to this core.
    pub(crate) fn pin_thread(&self) {
        // SAFETY: an empty set is all zeros, each CPU came out of such a set, and the size is right.
        unsafe {
            let mut set = std::mem::zeroed();
            self.cpus.iter().for_each(|&cpu| libc::CPU_SET(cpu, &mut set));
            libc::sched_setaffinity(0, size_of_val(&set), &set);
        }
    }

    /// Moves the pages of `bytes` to this core's NUMA node.
    pub(crate) fn move_pages_here(&self, bytes: *const u8, length: usize) {
        const MPOL_MF_MOVE: i32 = 2;
        let pages: Vec<_> = (0..length).step_by(PAGE).map(|at| bytes.wrapping_add(at)).collect();
        let nodes = vec![self.node; pages.len()];
        let mut status = vec![-1; pages.len()];
        // SAFETY: the three arrays have that length, and moving a page changes none of its bytes.
        unsafe {
            let from = pages.as_ptr();
            let to = nodes.as_ptr();
            libc::syscall(
                libc::SYS_move_pages,
                0,
                pages.len(),
                from,
                to,
                status.as_mut_ptr(),
                MPOL_MF_MOVE,
            );
        }
    }
}

pub(crate) fn has_several_nodes() -> bool {
    Path::new("/sys/devices/system/node/node1").exists()
}

fn allowed_cpus() -> Vec<usize> {
    // SAFETY: an empty set is all zeros, the size is right, and each CPU lies within the set.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &mut set);
        (0..8 * size_of_val(&set)).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
    }
}

/// Assigns a core to each thread, node by node, so that one shard's threads share a node.
fn assign_cores(cpus: &[usize], sysfs: &Path, threads: usize) -> Vec<Core> {
    let describe = |&cpu: &usize| {
        let dir = sysfs.join(format!("cpu{cpu}"));
        let siblings = fs::read_to_string(dir.join("topology/thread_siblings_list")).ok()?;
        let mut names = fs::read_dir(dir).ok()?.flatten().map(|entry| entry.file_name());
        let node = names.find_map(|name| name.to_str()?.strip_prefix("node")?.parse::<i32>().ok());
        Some((node.unwrap_or(0), siblings, cpu))
    };
    let mut cpus: Vec<_> = cpus.iter().map(describe).collect::<Option<_>>().unwrap_or_default();
    cpus.sort();
    let cores = cpus.chunk_by(|a, b| a.1 == b.1);
    let cores = cores.map(|siblings| Core {
        node: siblings[0].0,
        cpus: siblings.iter().map(|cpu| cpu.2).collect(),
    });
    let per_core = |core: &Core| if threads == cpus.len() { core.cpus.len() } else { 1 };
    let assigned: Vec<_> = cores.flat_map(|core| vec![core.clone(); per_core(&core)]).collect();
    if assigned.len() == threads { assigned } else { Vec::new() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_get_cores_node_by_node_if_they_fill_the_machine() {
        let sysfs = tempfile::tempdir().unwrap();
        for cpu in 0..8 {
            let dir = sysfs.path().join(format!("cpu{cpu}"));
            let core = cpu % 4;
            fs::create_dir_all(dir.join(format!("node{}", core % 2))).unwrap();
            fs::create_dir(dir.join("topology")).unwrap();
            let siblings = format!("{core},{}\n", core + 4);
            fs::write(dir.join("topology/thread_siblings_list"), siblings).unwrap();
        }
        let assigned = |threads| assign_cores(&Vec::from_iter(0..8), sysfs.path(), threads);
        let cores =
            [0, 2, 1, 3].map(|core| Core { node: core as i32 % 2, cpus: vec![core, core + 4] });
        assert_eq!(assigned(4), cores);
        assert_eq!(
            assigned(8),
            cores.iter().flat_map(|core| [core, core]).cloned().collect::<Vec<_>>()
        );
        assert!(assigned(3).is_empty() && assigned(6).is_empty() && assigned(16).is_empty());
    }

    #[test]
    fn a_core_pins_its_thread() {
        let cpus = allowed_cpus()[..1].to_vec();
        let core = Core { node: 0, cpus: cpus.clone() };
        let bound = std::thread::spawn(move || (core.pin_thread(), allowed_cpus()).1);
        assert_eq!(bound.join().unwrap(), cpus);
    }
}
