//! The Rust interface's own cost, beside iceoryx2's and the heap's. Prints rows for `make bench`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use ebbtide::{Queue, Size, Store};
use iceoryx2::prelude::*;

const ROUNDS: usize = 7;
const ROUND: Duration = Duration::from_millis(100);

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
type Call<'a> = &'a dyn Fn() -> Result<usize>;

fn seconds_per_call(call: Call<'_>) -> Result<f64> {
    call()?;
    let (started, mut count) = (Instant::now(), 0_u32);
    while started.elapsed() < ROUND {
        // Doubling, so that reading the clock costs nothing.
        let more = count.max(1);
        (0..more).try_for_each(|_| call().map(drop))?;
        count += more;
    }
    Ok(started.elapsed().as_secs_f64() / f64::from(count))
}

/// From rounds that take turns, so that all meet the same noise.
fn medians<const N: usize>(calls: [Call<'_>; N]) -> Result<[f64; N]> {
    let mut samples = [[0.0; ROUNDS]; N];
    for round in 0..ROUNDS {
        for (call, samples) in calls.iter().zip(&mut samples) {
            samples[round] = seconds_per_call(call)?;
        }
    }
    Ok(samples.map(|mut samples| *samples.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1))
}

fn main() -> Result<()> {
    let store = Store::connect()?;
    let queue = Queue::new(&store, None)?;
    set_log_level(LogLevel::Error);
    let node = NodeBuilder::new().create::<ipc::Service>()?;
    print!("| Size | Put, get, release | Get, release | Through a `Queue` ");
    println!("| iceoryx2: send, receive | Copy to a `Vec` |");
    println!("{}|", "| --- ".repeat(6));
    for bytes in [100, 4 << 10, 128 << 10, 1 << 20, 16 << 20, 256 << 20] {
        let source = vec![1; bytes];
        let kept = store.put(&source)?;
        let name = ServiceName::new(&format!("bench/{}/{bytes}", std::process::id()))?;
        let service = node.service_builder(&name).publish_subscribe::<[u8]>();
        let service = service.max_subscribers(1).open_or_create()?;
        let publisher = service.publisher_builder().initial_max_slice_len(bytes).create()?;
        let subscriber = service.subscriber_builder().create()?;
        let times = medians([
            &|| Ok(store.get(&store.put(&source)?)?.len()),
            &|| Ok(store.get(&kept)?.len()),
            &|| {
                queue.put(&source, ROUND)?;
                Ok(queue.get(ROUND)?.map_or(0, |view| view.len()))
            },
            &|| {
                publisher.loan_slice_uninit(bytes)?.write_from_slice(&source).send()?;
                Ok(subscriber.receive()?.ok_or("nothing arrived")?.len())
            },
            &|| Ok(black_box(source.clone()).len()),
        ])?;
        let cells = times.map(|seconds| format!("{:.1?}", Duration::from_secs_f64(seconds)));
        println!("| {} | {} |", Size(bytes as u64), cells.join(" | "));
    }
    Ok(())
}
