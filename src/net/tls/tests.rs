use super::*;
use rustls::crypto::{CipherSuiteCommon, ring::cipher_suite::TLS13_AES_128_GCM_SHA256};
use rustls::{SupportedCipherSuite, Tls13CipherSuite};

/// Two open sessions that change their keys after this many records, where real ones do after 2²⁴.
fn pair(records_for_a_key: u64) -> [Session; 2] {
    let real = TLS13_AES_128_GCM_SHA256.tls13().unwrap();
    let common = CipherSuiteCommon {
        confidentiality_limit: records_for_a_key,
        ..real.common
    };
    let suite = SupportedCipherSuite::Tls13(Box::leak(Tls13CipherSuite { common, ..*real }.into()));
    let end = |dialled| Session::on(Records::with_suite(&[1; 32], dialled, suite).unwrap());
    Session::shake_hands([true, false].map(|dialled| end(dialled).unwrap())).unwrap()
}

#[test]
fn an_end_with_another_seed_is_refused() {
    let ends = |other| [([1; 32], true), ([other; 32], false)];
    let outcome =
        |other| Session::shake_hands(ends(other).map(|end| Session::new(&end.0, end.1).unwrap()));
    assert!(outcome(1).is_ok());
    let error = outcome(2).err().unwrap();
    assert!(error.to_string().contains("certificate"), "{error}");
}

#[test]
fn keys_change_in_time_also_if_only_one_end_ever_sends() {
    let [mut sender, mut receiver] = pair(4);
    let mut updates = 0;
    for number in 0..1000_u32 {
        sender.encrypt(&number.to_le_bytes()).unwrap();
        updates += usize::from(sender.outgoing.filled().len() > 4 + 22);
        sender.deliver(&mut receiver).unwrap();
        assert_eq!(receiver.plain.filled(), number.to_le_bytes());
        receiver.plain.consume(4);
    }
    assert!(updates > 100, "{updates}");
    receiver.encrypt(b"at last").unwrap();
    receiver.deliver(&mut sender).unwrap();
    assert_eq!(sender.plain.filled(), b"at last");
}

#[test]
fn no_altered_bit_of_a_record_gives_any_text() {
    // In TLS 1.3 a record's first three bytes are constants, which rustls does not rely on.
    for bit in 8 * 3..8 * (22 + 3) {
        let [mut sender, mut receiver] = pair(100);
        sender.encrypt(b"abc").unwrap();
        sender.outgoing.filled_mut()[bit / 8] ^= 1 << (bit % 8);
        sender.encrypt(&[0; 1 << 16]).unwrap();
        assert!(sender.deliver(&mut receiver).is_err(), "bit {bit}");
        assert!(receiver.decrypt(&mut [0; 8]).is_err() && receiver.plain.is_empty());
    }
}
