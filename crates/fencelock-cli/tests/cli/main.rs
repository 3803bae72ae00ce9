//! The `fencelock` binary, run as users run it, against real stores.

/// Runs each `fn(Bed)` as a test on Redis and on SQLite.
macro_rules! on_each_store {
    ($($test:ident),* $(,)?) => {
        on_each_store!(@on redis: $($test)*);
        on_each_store!(@on sqlite: $($test)*);
    };
    (@on $store:ident: $($test:ident)*) => {
        mod $store {
            $(#[test]
            fn $test() {
                super::$test(crate::bed::Bed::$store());
            })*
        }
    };
}

mod bed;
mod errors;
mod exclusion;
mod family;
mod inspect;
mod loss;
mod nesting;
mod process;
mod stores;
mod terminal;
mod tmux;
mod watch;
