//! Reads the matrix named `input`, which Python may have stored, and stores its transpose as
//! `output`.

use std::error::Error;
use std::time::Duration;

fn main() -> Result<(), Box<dyn Error>> {
    let store = ebbtide::Store::connect()?;
    let input = store.lookup("input", Duration::from_secs(10))?.ok_or("nothing is named input")?;
    let view = store.get(&input)?;
    let array = view.array().ok_or("input is not an array")?;
    let [rows, columns] = array.shape[..] else { return Err("input is not a matrix".into()) };

    let mut draft = store.create_array(&array.dtype, &[columns, rows])?;
    let (rows, columns) = (usize::try_from(rows)?, usize::try_from(columns)?);
    let item_bytes = (view.len() / (rows * columns).max(1)).max(1);
    for (to, item) in draft.chunks_mut(item_bytes).enumerate() {
        let from = if array.fortran_order { to } else { to % rows * columns + to / rows };
        item.copy_from_slice(&view[from * item_bytes..][..item_bytes]);
    }
    Ok(store.set_name("output", &draft.seal()?, None)?)
}
