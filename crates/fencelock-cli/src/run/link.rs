//! The socket between supervisor and keeper: lines of JSON. Its end tells either of the other's death.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::task::Poll;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::command::Grants;
use super::countdown::Deadline;
use super::keeper::Ending;

/// From the supervisor.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Start {
        grants: Grants,
        deadline: Deadline,
        lend_terminal: bool,
    },
    Deadline(Deadline),
    /// For the command's group.
    Signal(i32),
}

/// From the keeper.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The command's process group.
    Started(i32),
    /// The signal that stopped the command.
    Stopped(i32),
    /// The command and all that it started have gone.
    Ended(Ending),
}

pub struct Link {
    socket: BufReader<UnixStream>,
    line: Vec<u8>,
}

impl Link {
    pub fn pair() -> io::Result<(Self, Self)> {
        let link = |socket| Self { socket: BufReader::new(socket), line: Vec::new() };
        UnixStream::pair().map(|(one, other)| (link(one), link(other)))
    }

    /// Waits for room. A failure means that the peer has gone, which `receive` tells.
    pub fn send(&self, message: &impl Serialize) {
        self.write(message, false);
    }

    /// Drops the message, which must be short, if the peer has stopped reading.
    pub fn offer(&self, message: &impl Serialize) {
        self.write(message, true);
    }

    fn write(&self, message: &impl Serialize, nonblocking: bool) {
        let line = serde_json::to_string(message).expect("messages are plain data") + "\n";
        let mut socket = self.socket.get_ref();
        let _ =
            socket.set_nonblocking(nonblocking).and_then(|()| socket.write_all(line.as_bytes()));
    }

    /// Never waits. `Ready(None)` once the peer has gone.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Poll<Option<T>> {
        let _ = self.socket.get_ref().set_nonblocking(true);
        match self.socket.read_until(b'\n', &mut self.line) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
            _ => Poll::Ready(serde_json::from_slice(&std::mem::take(&mut self.line)).ok()),
        }
    }

    pub fn close(&self) {
        let _ = self.socket.get_ref().shutdown(std::net::Shutdown::Both);
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.get_ref().as_fd()
    }
}
