//! A guest that floods, stalls or lies.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use smoltcp::socket::tcp::State;
use smoltcp::wire::{Ipv4Packet, TcpControl, TcpRepr, TcpSeqNumber};

use super::guest::{Guest, IPV4};
use super::segment::{RAW_PORT, packet, syn};
use crate::CLAIM_BYTES;
use crate::connection::IDLE_LIMIT;
use crate::port::{MAX_CONNECTIONS, MAX_WAITING_REPLIES};
use crate::tcp::RECEIVE_BYTES;

#[test]
fn a_flood_of_half_open_connections_spares_the_real_ones() {
    let mut guest = Guest::v1();
    let older = guest.connect();
    for port in RAW_PORT..RAW_PORT + 5000 {
        guest.send_segment(&syn(port));
    }
    assert!(guest.segments().len() <= MAX_CONNECTIONS + MAX_WAITING_REPLIES);
    assert!(guest.ask_on(older, "GET /latest/id", &[]).ends_with("i-1"));
    assert_eq!(guest.ask("GET /latest/id", &[]).0, 200);
}

#[test]
fn a_connection_too_many_resets_the_one_that_has_been_silent_longest() {
    let mut guest = Guest::v1();
    let clients: Vec<_> = (0..MAX_CONNECTIONS).map(|_| guest.connect()).collect();
    guest.write(clients[0], "G");
    assert_eq!(guest.ask("GET /latest/id", &[]).0, 200);
    let reset: Vec<_> = (0..MAX_CONNECTIONS)
        .filter(|&index| guest.socket(clients[index]).state() == State::Closed)
        .collect();
    assert_eq!(reset, [1]);
}

#[test]
fn replies_that_the_guest_does_not_take_are_dropped_and_counted() {
    let mut guest = Guest::v1();
    for _ in 0..MAX_WAITING_REPLIES + 10 {
        guest.send_segment(&TcpRepr {
            dst_port: 81,
            ..syn(RAW_PORT)
        });
    }
    assert_eq!(guest.segments().len(), MAX_WAITING_REPLIES);
    assert_eq!(guest.count("tx_errors"), 10);
}

#[test]
fn a_client_that_never_reads_gets_one_response_made() {
    let mut guest = Guest::v1();
    let client = guest.connect();
    guest.write(client, &"GET /long HTTP/1.1\r\n\r\n".repeat(300));
    assert_eq!(guest.count("rx_no_token"), 1);
    assert_eq!(guest.ask("GET /latest/id", &[]).0, 200);
}

#[test]
fn a_segment_from_the_far_side_of_the_sequence_space_does_no_harm() {
    let mut guest = Guest::v1();
    let established = guest.shake_hands(syn(RAW_PORT));
    let whole_window = [b'x'; RECEIVE_BYTES];
    guest.send_segment(&TcpRepr {
        control: TcpControl::Fin,
        payload: &whole_window,
        ..established
    });
    let next = established.seq_number + RECEIVE_BYTES + 1;
    let seq_number = TcpSeqNumber(next.0.wrapping_add(i32::MIN));
    guest.send_segment(&TcpRepr {
        seq_number,
        payload: b"x",
        ..established
    });
    assert_recovers(&mut guest);
}

/// Takes what the service has to send. It must then let the monitor sleep.
fn drain(guest: &mut Guest) -> Vec<Vec<u8>> {
    let frames = std::iter::from_fn(|| guest.port.next_frame_at(guest.now));
    let frames: Vec<_> = frames.take(20_000).collect();
    assert!(frames.iter().all(|frame| frame.len() <= 1514));
    assert_ne!(guest.port.delay_at(guest.now), Some(Duration::ZERO));
    frames
}

fn assert_recovers(guest: &mut Guest) {
    guest.now += IDLE_LIMIT;
    drain(guest);
    assert_eq!(guest.port.deadline(), None);
    assert_eq!(guest.ask("GET /latest/id", &[]).0, 200);
}

/// A segment, placed relative to the last one that the service has sent.
#[derive(Debug, Clone)]
struct Lie {
    control: TcpControl,
    sequence_error: i32,
    ack_error: Option<i32>,
    window: u16,
    text: String,
    /// The milliseconds that pass before the guest takes the answers, if it does.
    pause: Option<u64>,
}

fn error() -> impl Strategy<Value = i32> {
    prop_oneof![
        12 => Just(0),
        3 => -2..3,
        3 => -9000..9000,
        1 => any::<i32>(),
        1 => (-9000..9000).prop_map(|near: i32| near.wrapping_add(i32::MIN)),
    ]
}

prop_compose! {
    fn lie()(
        control in prop_oneof![20 => Just(TcpControl::None), 3 => Just(TcpControl::Fin), 1 => select(&[TcpControl::Syn, TcpControl::Rst][..])],
        sequence_error in error(),
        ack_error in proptest::option::weighted(0.95, error()),
        window in prop_oneof![0..3u16, any::<u16>()],
        text in select(&["", "", "x", "GET /long HTTP/1.1\r\n\r\n", "GET / HTTP/1.0\r\n\r\n"][..]),
        repeats in select(&[1, 1, 200, 2500][..]),
        pause in proptest::option::weighted(0.8, select(&[0, 0, 1, 1500, 30_000][..])),
    ) -> Lie {
        Lie { control, sequence_error, ack_error, window, text: text.repeat(repeats), pause }
    }
}

proptest! {
    #[test]
    fn damaged_frames_do_no_harm(damage in vec((any::<Index>(), any::<u8>()), 0..5), length in 0..120usize) {
        let mut guest = Guest::v1();
        let mut frame = guest.frame(IPV4, &packet(&syn(RAW_PORT)));
        for (at, byte) in damage {
            *at.get_mut(&mut frame) = byte;
        }
        // A wrong checksum would hide the rest of the damage.
        if let Ok(mut ip) = Ipv4Packet::new_checked(&mut frame[14..]) {
            ip.fill_checksum();
        }
        frame.resize(length, 0);
        let start = &frame[..length.min(CLAIM_BYTES)];
        prop_assert_eq!(guest.port.claims(start), guest.port.claims(&frame));
        guest.port.receive_at(&frame, guest.now);
        drain(&mut guest);
        assert_recovers(&mut guest);
    }

    #[test]
    fn a_lying_tcp_does_no_harm(
        first_sequence in error(),
        max_seg_size in proptest::option::of(prop_oneof![0..20u16, any::<u16>()]),
        window_scale in proptest::option::of(0..20u8),
        sack_permitted: bool,
        lies in vec(lie(), 1..30),
    ) {
        let mut guest = Guest::v1();
        let seq_number = TcpSeqNumber(first_sequence);
        let mut honest = guest.shake_hands(TcpRepr { seq_number, max_seg_size, window_scale, sack_permitted, ..syn(RAW_PORT) });
        let shifted = |number: TcpSeqNumber, by| TcpSeqNumber(number.0.wrapping_add(by));
        for lie in lies {
            guest.send_segment(&TcpRepr {
                control: lie.control,
                seq_number: shifted(honest.seq_number, lie.sequence_error),
                ack_number: honest.ack_number.zip(lie.ack_error).map(|(ack, by)| shifted(ack, by)),
                window_len: lie.window,
                payload: lie.text.as_bytes(),
                ..honest
            });
            let Some(pause) = lie.pause else { continue };
            guest.now += Duration::from_millis(pause);
            if let Some(frame) = drain(&mut guest).last() {
                let last = smoltcp::wire::TcpPacket::new_unchecked(&frame[34..]);
                honest.seq_number = last.ack_number();
                honest.ack_number = Some(last.seq_number() + last.segment_len());
            }
        }
        assert_recovers(&mut guest);
    }
}
