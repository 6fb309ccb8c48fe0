//! Simulation of the keeper.
