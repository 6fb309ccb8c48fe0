use std::time::Duration;

use ebbtide::{Draft, Error, Queue, Ref, Store, View};

use crate::{MIB, NO_WAIT, PATIENCE, Served, eventually, read_in_child};

#[test]
fn handles_cross_threads() {
    fn check<T: Send + Sync + 'static>() {}
    check::<(Store, Draft, Ref, View, Queue, Error)>();
}

#[test]
fn bytes_of_any_length_come_back_aligned() {
    let (_served, store) = Served::start();
    let source: Vec<u8> = (0..251).cycle().take(3 * MIB).collect();
    for len in [0, 1, 64, 4096, 32 * 1024 - 64, 32 * 1024, 2 * MIB + 1] {
        for bytes in [&source[..len], &source[77..][..len]] {
            let view = store.get(&store.put(bytes).unwrap()).unwrap();
            assert!(*view == *bytes && view.array().is_none());
            assert_eq!(view.as_ptr().addr() % 64, 0);
        }
    }
}

#[test]
fn an_array_is_built_in_place_and_keeps_its_description() {
    let (_served, store) = Served::start();
    let mut draft = store.create_array("<u2", &[2, 3]).unwrap();
    draft.fill(7);
    let view = store.get(&draft.seal().unwrap()).unwrap();
    let array = view.array().unwrap();
    assert_eq!((&*array.dtype, &*array.shape, &*view), ("<u2", &[2, 3][..], &[7; 12][..]));
}

#[test]
fn arrays_that_numpy_could_not_read_are_refused() {
    let (_served, store) = Served::start();
    let dtypes = ["", "f4", "float32", "<f1", "<b8", "<i16", "|O8"].map(|dtype| (dtype, &[1][..]));
    let shapes = [&[1; 65][..], &[u64::MAX], &[0, 1 << 63], &[1 << 40, 1 << 40]];
    for (dtype, shape) in dtypes.into_iter().chain(shapes.map(|shape| ("|u1", shape))) {
        let result = store.create_array(dtype, shape);
        assert!(matches!(result, Err(Error::InvalidInput(_))), "{dtype} {shape:?}");
    }
}

#[test]
fn the_last_draft_ref_or_view_frees_the_object() {
    let (_served, store) = Served::start();
    let objects = || store.stats().unwrap().objects;
    let (draft, object) = (store.create(9).unwrap(), store.put(b"kept").unwrap());
    let (twin, view) = (object.clone(), store.get(&object).unwrap());
    assert_eq!((objects(), &twin), (2, &object));
    drop((draft, object, twin));
    let _reuses = store.put(b"over").unwrap();
    store.trim().unwrap();
    assert_eq!((objects(), &*view), (2, &b"kept"[..]));
    drop(view);
    eventually(|| objects() == 1);
}

#[test]
fn names_hold_objects_until_deleted_or_expired() {
    let (_served, store) = Served::start();
    let object = store.put(b"value").unwrap();
    store.set_name("lasting", &object, None).unwrap();
    store.set_name("brief", &object, Some(Duration::from_millis(20))).unwrap();
    assert_eq!(store.lookup("lasting", NO_WAIT).unwrap(), Some(object));
    eventually(|| store.names().unwrap().len() == 1);
    assert_eq!(read_in_child(&store, "lasting"), b"value");
    assert!(store.delete("lasting").unwrap() && !store.delete("lasting").unwrap());
    assert_eq!(store.lookup("lasting", NO_WAIT).unwrap(), None);
    assert!(matches!(store.delete(""), Err(Error::InvalidInput(_))));
}

#[test]
fn a_full_store_refuses_or_waits() {
    let (_served, store) = Served::start();
    let ballast = store.create(40 * MIB).unwrap();
    for len in [40 * MIB, 128 * MIB, usize::MAX - 4096, usize::MAX] {
        let result = store.clone().with_timeout(NO_WAIT).create(len);
        assert!(matches!(result, Err(Error::StoreFull(_))), "{len}");
    }
    let waiting = std::thread::spawn(move || store.with_timeout(PATIENCE).create(40 * MIB));
    drop(ballast);
    waiting.join().unwrap().unwrap();
}

#[test]
fn a_ref_is_good_only_in_its_own_store() {
    let ((_first, ours), (_second, theirs)) = (Served::start(), Served::start());
    let (own, foreign) = (ours.put(b"own").unwrap(), theirs.put(b"foreign").unwrap());
    assert_ne!(own, foreign);
    assert!(matches!(ours.get(&foreign), Err(Error::ObjectGone(_))));
    assert!(matches!(ours.set_name("name", &foreign, None), Err(Error::ObjectGone(_))));
}

#[test]
fn a_view_outlasts_the_keeper_and_the_store() {
    let (mut served, store) = Served::start();
    let view = store.get(&store.put(b"value").unwrap()).unwrap();
    served.server.kill().unwrap();
    served.server.wait().unwrap();
    assert!(matches!(store.put(b"other"), Err(Error::StoreGone(_))));
    drop(store);
    // A child that another test is starting may have the socket for a moment.
    eventually(|| matches!(Store::connect_to(served.socket()), Err(Error::StoreGone(_))));
    assert_eq!(&*view, b"value");
}
