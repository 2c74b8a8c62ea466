//! Tests of the policy layer, from a catalog snapshot and a config to a decision.

mod column_numbers;
mod fixture;
mod resolver;
mod topics;
mod transitions;
