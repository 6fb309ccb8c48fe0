//! Gives Kubernetes workloads a usable `/dev/shm`.
//!
//! `rule` decides what a manifest lacks, on a `tree`. `text` finds where that goes in a file,
//! and `policy` says the same in the API server's language. This crate serves the `ebbtide`
//! command and the Python package, and its Rust interface is not stable.
//!
//! ```
//! use ebbtide_k8s::{Rule, Source, patch};
//!
//! let pod = "kind: Pod\nspec:\n  containers:\n  - name: train # stays\n";
//! let source = Source::decode(pod.into())?;
//! let patched = patch(&source, &Rule::default())?.text();
//! assert!(patched.starts_with(pod) && patched.contains("mountPath: /dev/shm"));
//! # Ok::<(), ebbtide_k8s::Refusal>(())
//! ```

#![forbid(unsafe_code)]

mod policy;
mod rule;
mod text;
mod tree;

pub use policy::policy;
pub use rule::{Addition, Changes, Malformed, Remark, Rule, SizeLimit, Verdict};
pub use text::{MAX_FILE_BYTES, Patch, Refusal, Report, Source, check, kustomize_patches, patch};
pub use tree::Step;
