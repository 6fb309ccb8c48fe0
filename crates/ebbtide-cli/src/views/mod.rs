//! The ways to show a survey.

pub(crate) mod json;
mod metrics;
pub(crate) mod terminal;
pub(crate) mod text;
pub(crate) mod web;
