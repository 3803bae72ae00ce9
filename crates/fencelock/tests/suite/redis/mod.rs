//! Redis, in every topology.

mod conformance;
