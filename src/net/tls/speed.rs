//! How fast this core encrypts.

use super::{RECORD, Session};
use std::io;
use std::time::Instant;

impl Session {
    /// Hands all that this end has to send to `peer`, in the same process.
    pub(super) fn deliver(&mut self, peer: &mut Self) -> io::Result<()> {
        peer.incoming.push(self.outgoing.filled());
        self.outgoing.consume(usize::MAX);
        while peer.missing() == 0 {
            peer.decrypt(&mut [])?;
        }
        Ok(())
    }

    pub(super) fn shake_hands([mut dialler, mut listener]: [Self; 2]) -> io::Result<[Self; 2]> {
        dialler.deliver(&mut listener)?;
        listener.deliver(&mut dialler)?;
        dialler.deliver(&mut listener)?;
        Ok([dialler, listener])
    }

    /// The bits that this core encrypts in a second, at best.
    pub fn measure_speed() -> io::Result<f64> {
        let ends = [Self::new(&[0; 32], true)?, Self::new(&[0; 32], false)?];
        let ([mut sender, _], text) = (Self::shake_hands(ends)?, vec![1; 16 * RECORD]);
        let mut least = f64::MAX;
        for _ in 0..64 {
            let start = Instant::now();
            sender.encrypt(&text)?;
            least = least.min(start.elapsed().as_secs_f64());
            sender.outgoing.consume(usize::MAX);
        }
        Ok(8.0 * text.len() as f64 / least)
    }
}
