use std::thread;

use ebbtide::Queue;

use crate::{MIB, NO_WAIT, PATIENCE, Served, eventually};

#[test]
fn messages_come_in_order_within_the_bound() {
    let (_served, store) = Served::start();
    let queue = Queue::new(&store, Some(3)).unwrap();
    let messages = [vec![], vec![1; 100], vec![2; MIB]];
    assert!(messages.iter().all(|message| queue.put(message, NO_WAIT).unwrap()));
    assert!(!queue.put(b"one too many", NO_WAIT).unwrap());
    assert_eq!(queue.len().unwrap(), 3);
    assert!(messages.iter().all(|message| *queue.get(NO_WAIT).unwrap().unwrap() == **message));
    assert!(queue.is_empty().unwrap() && queue.get(NO_WAIT).unwrap().is_none());
}

#[test]
fn many_to_many_delivers_each_message_once() {
    const EACH: u32 = 5000;
    let (_served, store) = Served::start();
    let queue = &Queue::new(&store, Some(8)).unwrap();
    let send = |number: u32| {
        let repeats = if number.is_multiple_of(16) { 10_000 } else { 1 };
        assert!(queue.put(&number.to_le_bytes().repeat(repeats), PATIENCE).unwrap());
    };
    let receive = |_| {
        let view = queue.get(PATIENCE).unwrap().unwrap();
        u32::from_le_bytes(*view.last_chunk().unwrap())
    };
    let mut received: Vec<u32> = thread::scope(|scope| {
        let receivers = [0, 1, 2].map(|sender| {
            scope.spawn(move || (sender * EACH..).take(EACH as usize).for_each(send));
            scope.spawn(move || (0..EACH).map(receive).collect::<Vec<_>>())
        });
        receivers.into_iter().flat_map(|receiver| receiver.join().unwrap()).collect()
    });
    received.sort_unstable();
    assert!(received.into_iter().eq(0..3 * EACH));
}

#[test]
fn unread_messages_end_with_the_queue_and_read_ones_outlast_it() {
    let (_served, store) = Served::start();
    let queue = Queue::new(&store, None).unwrap();
    for len in [MIB, 100, MIB] {
        assert!(queue.put(&vec![7; len], NO_WAIT).unwrap());
    }
    let read = queue.get(NO_WAIT).unwrap().unwrap();
    drop(queue);
    eventually(|| store.stats().unwrap().objects == 1);
    store.trim().unwrap();
    assert!(*read == vec![7; MIB]);
}
