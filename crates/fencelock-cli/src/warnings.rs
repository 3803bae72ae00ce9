//! Shows the library's warnings, such as why it is still waiting, once each.

use std::collections::HashSet;
use std::fmt;
use std::sync::Mutex;

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::output;

#[derive(Default)]
struct Warnings {
    shown: Mutex<HashSet<String>>,
}

pub fn show() {
    // `run` reports a loss itself, together with what became of the command.
    let ours = Targets::new()
        .with_target("fencelock", Level::WARN)
        .with_target("fencelock::loss", LevelFilter::OFF);
    let subscriber = tracing_subscriber::registry().with(ours).with(Warnings::default());
    tracing::subscriber::set_global_default(subscriber).expect("it is set only here");
}

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (mut name, mut message) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "name" => name = format!("{value:?}: "),
            "message" => message = format!("{value:?}"),
            _ => {}
        });
        let line = name + &message;
        if self.shown.lock().is_ok_and(|mut shown| shown.insert(line.clone())) {
            output::say(&line);
        }
    }
}
