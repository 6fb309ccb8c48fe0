use std::fs;

use super::*;
use crate::headroom::MIB;

const MEMINFO: (&str, &str) = ("proc/meminfo", "MemTotal: 8388608 kB\nMemAvailable: 4194304 kB\n");
const V2_MOUNT: (&str, &str) =
    ("proc/self/mountinfo", "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");

fn read_tree(files: &[(&str, &str)]) -> Headroom {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    Gauge { root: root.path().into(), subject: Subject::Process(None) }.read()
}

#[test]
fn without_a_cgroup_limit_the_machine_decides() {
    let headroom = read_tree(&[
        MEMINFO,
        V2_MOUNT,
        ("proc/self/cgroup", "0::/job\n"),
        ("sys/fs/cgroup/job/memory.max", "max\n"),
    ]);
    assert!(!headroom.in_cgroup);
    assert_eq!(headroom.free_bytes, 4096 * MIB - 8192 * MIB / 20);
}

#[test]
fn v2_takes_the_tightest_ancestor_and_frees_cache_but_not_shared_memory() {
    let headroom = read_tree(&[
        MEMINFO,
        V2_MOUNT,
        ("proc/self/cgroup", "0::/pod/job\n"),
        ("sys/fs/cgroup/pod/job/memory.max", "1073741824\n"),
        ("sys/fs/cgroup/pod/job/memory.current", "0\n"),
        ("sys/fs/cgroup/pod/memory.max", "536870912\n"),
        ("sys/fs/cgroup/pod/memory.high", "max\n"),
        ("sys/fs/cgroup/pod/memory.current", "419430400\n"),
        (
            "sys/fs/cgroup/pod/memory.stat",
            "file 314572800\nshmem 209715200\ninactive_file 62914560\nactive_file 41943040\n",
        ),
    ]);
    let free_bytes = (512 - 300 - 32) * MIB;
    assert_eq!(headroom, Headroom { free_bytes, capacity_bytes: 512 * MIB, in_cgroup: true });
}

#[test]
fn v2_respects_memory_high() {
    let headroom = read_tree(&[
        MEMINFO,
        V2_MOUNT,
        ("proc/self/cgroup", "0::/\n"),
        ("sys/fs/cgroup/memory.max", "max\n"),
        ("sys/fs/cgroup/memory.high", "268435456\n"),
        ("sys/fs/cgroup/memory.current", "300000000\n"),
    ]);
    assert_eq!((headroom.free_bytes, headroom.capacity_bytes), (0, 256 * MIB));
}

#[test]
fn v1_in_a_container_whose_mount_starts_at_its_own_cgroup() {
    let headroom = read_tree(&[
        MEMINFO,
        ("proc/self/cgroup", "5:cpu,cpuacct:/x\n4:memory:/docker/abc\n0::/\n"),
        (
            "proc/self/mountinfo",
            "1 0 0:1 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n",
        ),
        ("sys/fs/cgroup/memory/memory.limit_in_bytes", "536870912\n"),
        ("sys/fs/cgroup/memory/memory.usage_in_bytes", "209715200\n"),
        ("sys/fs/cgroup/memory/memory.stat", "cache 1\ntotal_inactive_file 104857600\n"),
    ]);
    assert_eq!(headroom.free_bytes, (512 - 100 - 32) * MIB);
}

#[test]
fn v1_heeds_the_limit_of_an_ancestor_that_is_out_of_sight_under_a_covered_mount() {
    let headroom = read_tree(&[
        MEMINFO,
        ("proc/self/cgroup", "4:memory:/task/box\n"),
        (
            "proc/self/mountinfo",
            "1 0 0:1 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
             2 1 0:1 /task/box /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n",
        ),
        ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"),
        ("sys/fs/cgroup/memory/memory.usage_in_bytes", "104857600\n"),
        ("sys/fs/cgroup/memory/memory.stat", "hierarchical_memory_limit 536870912\n"),
    ]);
    assert_eq!(headroom.free_bytes, (512 - 100 - 32) * MIB);
}

#[test]
fn v2_counts_half_of_the_kernels_caches_as_free() {
    let headroom = read_tree(&[
        MEMINFO,
        V2_MOUNT,
        ("proc/self/cgroup", "0::/\n"),
        ("sys/fs/cgroup/memory.max", "536870912\n"),
        ("sys/fs/cgroup/memory.current", "536870912\n"),
        ("sys/fs/cgroup/memory.stat", "slab_reclaimable 419430400\nslab 429430400\n"),
    ]);
    assert_eq!(headroom.free_bytes, (200 - 32) * MIB);
}

#[test]
fn missing_files_do_not_stop_the_store() {
    assert_eq!(read_tree(&[]), Headroom::UNKNOWN);
}

#[test]
fn only_under_strict_overcommit_does_the_commit_limit_count() {
    let meminfo = format!("{}CommitLimit: 3145728 kB\nCommitted_AS: 2097152 kB\n", MEMINFO.1);
    for (mode, available_mib) in [("0\n", 4096), ("2\n", 1024)] {
        let headroom = read_tree(&[(MEMINFO.0, &meminfo), ("proc/sys/vm/overcommit_memory", mode)]);
        assert_eq!(headroom.free_bytes, available_mib * MIB - 8192 * MIB / 20);
    }
}
