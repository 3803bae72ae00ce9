//! Each fault of the relay, seen from both of its ends.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use testbed::Direction::{Replies, Requests};
use testbed::{PATIENCE, Relay, eventually};

struct Wire {
    relay: Relay,
    listener: TcpListener,
}

impl Wire {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        Self { relay: Relay::to(listener.local_addr().unwrap()), listener }
    }

    /// The client's end and the server's.
    fn connect(&self) -> [TcpStream; 2] {
        let accepted = self.relay.connections_accepted();
        let ends =
            [TcpStream::connect(self.relay.addr()).unwrap(), self.listener.accept().unwrap().0];
        eventually(PATIENCE, "the link", || self.relay.connections_accepted() > accepted);
        ends.iter().for_each(|end| end.set_read_timeout(Some(PATIENCE)).unwrap());
        ends
    }
}

fn send(mut end: &TcpStream, text: &str) {
    end.write_all(text.as_bytes()).unwrap();
}

fn expect(mut end: &TcpStream, text: &str) {
    let mut bytes = vec![0; text.len()];
    end.read_exact(&mut bytes).unwrap();
    assert_eq!(bytes, text.as_bytes());
}

fn expect_end(mut end: &TcpStream) {
    assert_eq!(end.read(&mut [0]).unwrap(), 0);
}

fn expect_silence(mut end: &TcpStream) {
    end.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
    assert_eq!(end.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    end.set_read_timeout(Some(PATIENCE)).unwrap();
}

#[test]
fn delayed_bytes_keep_their_order_when_the_delay_ends() {
    let (wire, delay) = (Wire::new(), Duration::from_millis(200));
    let [client, server] = wire.connect();
    wire.relay.delay(Requests, delay);
    let start = Instant::now();
    send(&client, "a");
    eventually(PATIENCE, "arrival", || wire.relay.bytes_received(Requests) == 1);
    wire.relay.heal();
    send(&client, "b");
    expect(&server, "ab");
    assert!(start.elapsed() >= delay);
    assert_eq!([Requests, Replies].map(|way| wire.relay.bytes_delivered(way)), [2, 0]);
}

#[test]
fn a_held_request_is_overtaken_and_lands_after_its_sender_has_gone() {
    let wire = Wire::new();
    let [client, server] = wire.connect();
    wire.relay.hold_existing(Requests);
    send(&client, "old");
    drop(client);
    let [second_client, second_server] = wire.connect();
    send(&second_client, "new");
    expect(&second_server, "new");
    expect_silence(&server);
    wire.relay.heal();
    expect(&server, "old");
    expect_end(&server);
}

#[test]
fn a_connection_that_lost_a_reply_is_closed_on_healing() {
    let wire = Wire::new();
    let [client, server] = wire.connect();
    wire.relay.drop_replies();
    send(&client, "request");
    expect(&server, "request");
    send(&server, "reply");
    expect_silence(&client);
    wire.relay.heal();
    expect_end(&client);
}

#[test]
fn a_blackhole_hides_even_a_close() {
    let wire = Wire::new();
    wire.relay.blackhole();
    let [client, server] = wire.connect();
    send(&client, "request");
    drop(client);
    expect_silence(&server);
}

#[test]
fn a_cut_after_a_request_delivers_it_and_no_reply() {
    let wire = Wire::new();
    let [client, server] = wire.connect();
    wire.relay.cut_after_request_containing("EVAL");
    send(&client, "PING");
    expect(&server, "PING");
    assert!(wire.relay.cut_is_pending());
    send(&client, "an EVAL");
    expect(&server, "an EVAL");
    send(&server, "reply");
    expect_end(&client);
    expect_end(&server);
}

#[test]
fn refusal_and_idle_cuts_last_until_healing() {
    let wire = Wire::new();
    wire.relay.cut_idle(Duration::from_millis(50));
    expect_end(&wire.connect()[0]);
    wire.relay.refuse();
    assert!(TcpStream::connect(wire.relay.addr()).is_err());
    wire.relay.heal();
    expect_silence(&wire.connect()[0]);
}
