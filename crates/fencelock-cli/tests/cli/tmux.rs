//! A real terminal with an interactive shell in it.

use std::time::Instant;

use testbed::PATIENCE;

use crate::bed::Bed;

pub struct Tmux<'a>(&'a Bed);

impl<'a> Tmux<'a> {
    pub fn start(bed: &'a Bed) -> Self {
        let tmux = Self(bed);
        // TMOUT ends the shell, and so the server, if the tests are killed.
        let shell = "env LANG=C.UTF-8 TMOUT=120 HISTFILE= PS1='ready> ' bash --norc --noprofile";
        tmux.call(&["new-session", "-d", "-x", "120", "-y", "30", shell]);
        tmux.await_prompt();
        tmux
    }

    pub fn call(&self, arguments: &[&str]) -> String {
        let mut tmux = self.0.command("tmux");
        let output = tmux.args(["-u", "-f", "/dev/null", "-S", "tmux"]).args(arguments).output();
        String::from_utf8(output.expect("tmux is installed").stdout).unwrap()
    }

    pub fn press(&self, key: &str) {
        self.call(&["send-keys", key]);
    }

    pub fn enter(&self, line: &str) {
        self.call(&["send-keys", "-l", line]);
        self.press("Enter");
    }

    pub fn screen(&self) -> String {
        self.call(&["capture-pane", "-p"])
    }

    #[track_caller]
    pub fn until(&self, what: &str, condition: impl Fn(&str) -> bool) -> String {
        let started = Instant::now();
        loop {
            let screen = self.screen();
            if condition(&screen) {
                return screen;
            }
            assert!(started.elapsed() < PATIENCE, "no {what:?} on this screen:\n{screen}");
            std::thread::sleep(PATIENCE / 1200);
        }
    }

    #[track_caller]
    pub fn await_text(&self, text: &str) -> String {
        self.until(text, |screen| screen.contains(text))
    }

    #[track_caller]
    pub fn await_prompt(&self) -> String {
        self.until("the prompt", |screen| screen.trim_end().ends_with("ready>"))
    }

    /// Asserts the exit status of the last line, and clears the screen.
    #[track_caller]
    pub fn assert_status(&self, status: i32) {
        self.await_prompt();
        self.enter("echo status=$?.");
        self.await_text(&format!("status={status}."));
        self.await_prompt();
        self.press("C-l");
        self.until("a clear screen", |screen| screen.trim() == "ready>");
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        self.call(&["kill-server"]);
    }
}
