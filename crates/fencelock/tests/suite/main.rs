//! The library's tests against real servers, in one binary so that it is linked once.

mod fence;
mod memory;
mod redis;
mod sharing;
mod sql;
mod support;
mod zookeeper;
