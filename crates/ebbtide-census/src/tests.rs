//! Trees in the form of `/proc` and `/sys`, for kernels and set-ups that a test cannot make.

use std::fs;

use super::*;

const MIB: u64 = 1 << 20;
const MEMFD_MINOR: u32 = 1;

/// A tree is one text, in which `==> PATH` starts each file.
fn census_of(trees: &[&str]) -> Census {
    let root = tempfile::tempdir().unwrap();
    for file in trees.iter().flat_map(|tree| tree.split("==> ").skip(1)) {
        let (path, text) = file.split_once('\n').unwrap();
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.replace("\\0", "\0")).unwrap();
    }
    let census = Census::take_in(root.path(), Some(rustix::fs::makedev(0, MEMFD_MINOR))).unwrap();
    let cgroup = census.cgroup.as_ref().map(|cgroup| &cgroup.account);
    for account in cgroup.into_iter().chain([&census.machine]) {
        let sum: u64 = Category::ALL.map(|category| account.category_bytes(category)).iter().sum();
        assert_eq!(sum, account.total_bytes);
    }
    census
}

const NODE: &str = include_str!("../trees/node.txt");
const POD: &str = include_str!("../trees/pod-v2.txt");

/// In the order of [`Category::ALL`].
fn mib_by_category(account: &Account) -> [u64; 7] {
    Category::ALL.map(|category| account.category_bytes(category) / MIB)
}

fn mib(account: &Account, line: Line) -> u64 {
    account.bytes(Item::Line(line)) / MIB
}

fn heaps(census: &Census, account: &Account) -> Vec<(u32, u64)> {
    let processes = census.processes.iter().enumerate();
    processes.map(|(at, process)| (process.pid, account.bytes(Item::Process(at)) / MIB)).collect()
}

fn segments<'a>(census: &'a Census, account: &Account) -> Vec<(&'a str, u64)> {
    let sizes = census.segments.iter().enumerate();
    sizes
        .map(|(at, part)| (part.name.to_str().unwrap(), account.bytes(Item::Segment(at)) / MIB))
        .collect()
}

#[test]
fn a_recording_of_cgroup_v2_shows_what_was_planted() {
    let census = census_of(&[include_str!("../trees/recorded-v2.txt")]);
    let (machine, pod) = (&census.machine, &census.cgroup.as_ref().unwrap().account);
    assert_eq!(pod.total_bytes, 600 * MIB);
    assert_eq!(heaps(&census, machine)[..4], [(96, 16), (97, 16), (101, 64), (103, 64)]);
    assert_eq!(heaps(&census, pod)[..4], [(96, 0), (97, 0), (101, 64), (103, 64)]);
    assert_eq!(segments(&census, pod), [("shmid 0", 24)]);
    // A recording has no descriptors by which to size the memfd and the shared mapping.
    let lines = [Line::UnseenShared, Line::InactiveCache, Line::SwapCache, Line::Uncounted];
    assert_eq!(lines.map(|line| mib(pod, line)), [56 + 40, 64, 48, 0]);
    assert_eq!([Line::HugePagesUsed, Line::HugePagesFree].map(|line| mib(machine, line)), [16, 48]);
    assert_eq!(pod.totals.swap.used_bytes, 48 * MIB);
    let [forked, alone] = [101, 104].map(|pid| census.process(pid).unwrap());
    assert!(forked.sole_heap_bytes.unwrap() < forked.heap_bytes / 10);
    assert_eq!(alone.sole_heap_bytes, Some(alone.heap_bytes));
}

#[test]
fn a_node_with_swap_and_a_pool_of_huge_pages() {
    let census = census_of(&[NODE]);
    let machine = &census.machine;
    assert_eq!(mib_by_category(machine), [3_000, 1_700, 4_016, 700, 2_048, 824, 4_096]);
    assert_eq!(heaps(&census, machine), [(100, 1_200), (101, 800), (200, 1_000)]);
    assert_eq!([Line::HugePagesUsed, Line::HugePagesFree].map(|l| mib(machine, l)), [512, 1_536]);
    let unattributed = [Line::UnseenHeap, Line::UnseenShared, Line::Uncounted];
    assert_eq!(unattributed.map(|line| mib(machine, line)), [72, 348, 404]);
    assert_eq!(
        machine.totals.swap,
        Swap { used_bytes: 1_024 * MIB, total_bytes: Some(4_096 * MIB) }
    );
    assert!(census.cgroup.is_none() && !census.unseen.outside_processes);
    assert_eq!(census.process(100).unwrap().command, "python train.py");
}

#[test]
fn without_root_a_mapping_is_sized_by_its_pages_and_its_copies_are_left_out() {
    let census = census_of(&[NODE]);
    let sizes =
        [("/dev/shm/plasmaAbC123", 1_000), ("shmid 7", 400), ("shmid 8", 200), ("memfd:a b", 100)];
    assert_eq!(segments(&census, &census.machine), sizes);
    let facts = census.segments.iter().map(|part| (part.kind, &part.pids[..], part.is_lower_bound));
    let expected: [(_, &[u32], _); 4] = [
        (Kind::Ray, &[100, 101], true),
        (Kind::SystemV, &[200], false),
        (Kind::SystemV, &[], false),
        // Its inode has the same number as the first System V segment.
        (Kind::Memfd, &[200], true),
    ];
    assert_eq!(facts.collect::<Vec<_>>(), expected);
}

#[test]
fn a_v2_container_is_reported_at_the_limit_of_its_pod() {
    let census = census_of(&[NODE, POD]);
    let CgroupAccount { directory, limit_bytes, account } = census.cgroup.as_ref().unwrap();
    assert!(directory.ends_with("kubepods.slice/pod") && *limit_bytes == Some(6_144 * MIB));
    assert_eq!(mib_by_category(account), [2_000, 1_200, 900, 110, 0, 14, 1_920]);
    assert_eq!(heaps(&census, account), [(100, 1_200), (101, 800), (200, 0)]);
    let sizes: Vec<_> = segments(&census, account).into_iter().map(|(_, mib)| mib).collect();
    assert_eq!(sizes, [1_000, 0, 200, 0]);
    assert_eq!([Line::ActiveCache, Line::KernelCaches].map(|line| mib(account, line)), [600, 60]);
    assert_eq!(account.totals.swap.used_bytes, 64 * MIB);
    assert!(census.outermost_cgroup.is_none());
}

#[test]
fn an_unheld_segment_is_the_cgroups_only_if_it_nearly_fits() {
    for (shared_mib, unheld_mib) in [(1_190, 190), (1_100, 0)] {
        let pod = POD.replace("shmem 1258291200", &format!("shmem {}", shared_mib * MIB));
        let census = census_of(&[NODE, &pod]);
        let account = &census.cgroup.as_ref().unwrap().account;
        assert_eq!(segments(&census, account)[2], ("shmid 8", unheld_mib));
    }
}

#[test]
fn a_v2_cgroup_over_its_limit_on_an_older_kernel_has_nothing_free() {
    let stat = "==> sys/fs/cgroup/kubepods.slice/pod/memory.stat\nanon 2097152000\n\
        kernel_stack 1048576\nslab 9437184\nslab_reclaimable 4194304\nsock 0\n";
    let high = "==> sys/fs/cgroup/kubepods.slice/pod/memory.high\n1073741824\n";
    let account = census_of(&[NODE, POD, stat, high]).cgroup.unwrap().account;
    assert_eq!(mib_by_category(&account), [2_000, 0, 0, 10, 0, 2_214, 0]);
}

#[test]
fn before_linux_5_3_forked_heaps_still_fit_the_total() {
    let rollup = |pid| {
        format!(
            "==> proc/{pid}/smaps_rollup\nRss: 4096000 kB\nPss: 2457600 kB\nAnonymous: 2048000 kB\n"
        )
    };
    let census = census_of(&[NODE, &rollup(100), &rollup(101)]);
    assert_eq!(heaps(&census, &census.machine), [(100, 1_036), (101, 1_036), (200, 1_000)]);
}

#[test]
fn segments_that_are_partly_in_swap_shrink_to_what_is_in_memory() {
    let swapped = NODE.replace("Shmem:           2097152", "Shmem:            870400");
    let census = census_of(&[&swapped]);
    let sizes: Vec<_> =
        segments(&census, &census.machine).into_iter().map(|(_, mib)| mib).collect();
    assert_eq!(sizes, [500, 200, 100, 50]);
}

#[test]
fn a_process_whose_first_thread_has_exited_keeps_its_heap() {
    let tree = "==> proc/300/status\nState:\tZ (zombie)\n==> proc/300/task/300/comm\nx\n\
        ==> proc/300/task/301/smaps_rollup\nPss_Anon: 51200 kB\n==> proc/300/task/301/comm\nx\n";
    let census = census_of(&[NODE, tree]);
    assert_eq!(heaps(&census, &census.machine).last(), Some(&(300, 50)));
}

#[test]
fn any_line_may_be_missing_cut_short_or_absurd() {
    let whole = [NODE, POD].concat();
    let lines: Vec<_> = whole.lines().collect();
    for (at, line) in lines.iter().enumerate() {
        if line.starts_with("==> ") || line.starts_with("MemTotal") {
            continue;
        }
        let is_number = |word: &str| word.parse::<u64>().is_ok();
        let words =
            line.split(' ').map(|word| if is_number(word) { "18446744073709551615" } else { word });
        for changed in [&line[..line.len() / 2], &words.collect::<Vec<_>>().join(" ")] {
            let tree = [&lines[..at], &[changed], &lines[at + 1..]].concat().join("\n");
            assert_eq!(census_of(&[&tree]).machine.total_bytes, 16_384 * MIB, "{changed}");
        }
    }
}
