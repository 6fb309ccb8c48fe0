//! Builds `ebbtide-preload` as a shared library, for the command to embed.
//!
//! Stable Cargo cannot depend on another crate's artifact, so this runs a second Cargo.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

/// Settings of the outer build, such as a static C library or a linter, that must not reach it.
const OUTER_ONLY: [&str; 3] = ["CARGO_ENCODED_RUSTFLAGS", "RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../ebbtide-preload");
    println!("cargo::rerun-if-changed=../ebbtide-retention");
    let (out, target) = (PathBuf::from(env::var("OUT_DIR")?), env::var("TARGET")?);
    // One build serves every profile, so it lies at the top of the outer target folder.
    let top = out.ancestors().take(6).find(|folder| folder.join("CACHEDIR.TAG").exists());
    let folder = top.unwrap_or(&out).join("preload-build");

    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["rustc", "--quiet", "--manifest-path", "../ebbtide-preload/Cargo.toml"]);
    cargo.args(["--profile", "preload", "--crate-type", "cdylib", "--target", &target]);
    cargo.arg("--target-dir").arg(&folder).env("CARGO_BUILD_BUILD_DIR", &folder);
    cargo.args(["--", "--cfg", "preloaded", "-C", "link-arg=-nostartfiles"]);
    // A symbol that the C library lacks would stop every program of a job.
    cargo.args(["-C", "link-arg=-Wl,-z,defs", "-l", "c"]);
    // A thread that is cancelled in `open` unwinds through the library.
    cargo.args(["-C", "force-unwind-tables=yes"]);
    for name in OUTER_ONLY {
        cargo.env_remove(name);
    }
    if !cargo.status()?.success() {
        return Err("cannot build ebbtide-preload".into());
    }
    let library = folder.join(target).join("preload/libebbtide_preload.so");
    std::fs::copy(library, out.join("preload.so"))?;
    Ok(())
}
