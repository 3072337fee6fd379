//! Which connections are encrypted.

use crate::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use std::fmt;

/// What the user asked for. Every rank of a job must ask for the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Encryption {
    Off,
    #[default]
    BetweenHosts,
    /// On loopback too. Unix sockets and shared memory cannot be captured, and stay as they are.
    Everywhere,
}

const REBUILD: &str = "was built without the cargo feature \"encryption\": turn that on, or, on a \
                       private network, set RALLIER_ENCRYPT=0 on every rank";

impl Encryption {
    /// From the value of `RALLIER_ENCRYPT`, or of the builder's option.
    pub fn new(given: Option<bool>) -> Result<Self> {
        match given {
            None => Ok(Self::BetweenHosts),
            Some(false) => Ok(Self::Off),
            Some(true) if cfg!(feature = "encryption") => Ok(Self::Everywhere),
            Some(true) => {
                let message = format!("encryption was asked for, but this program {REBUILD}");
                Err(Error::new(ErrorKind::Config, "configuration", message))
            }
        }
    }
}

impl fmt::Display for Encryption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Off => "encrypts nothing (RALLIER_ENCRYPT=0)",
            Self::BetweenHosts => "encrypts between hosts (RALLIER_ENCRYPT is unset)",
            Self::Everywhere => "encrypts on loopback too (RALLIER_ENCRYPT=1)",
        })
    }
}

/// What one end of a connection says about itself.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Terms {
    pub encryption: Encryption,
    pub can_encrypt: bool,
    pub is_tcp: bool,
    /// Its host's key, unless it sees the connection go to another host.
    pub stays_on: Option<u64>,
    /// A digest of the two endpoints that it sees.
    pub endpoints: u64,
}

/// Why two ends that hold the same secret cannot go on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Disagreement {
    /// The dialler's, and the listener's.
    Settings(Encryption, Encryption),
    DiallerCannot,
    ListenerCannot,
}

impl Terms {
    /// Whether the connection is encrypted. Both ends get the same answer.
    pub fn settle(dialler: Self, listener: Self) -> Result<bool, Disagreement> {
        // A proxy on loopback may be one end of a tunnel.
        let stays = dialler.stays_on.is_some()
            && (dialler.stays_on, dialler.endpoints) == (listener.stays_on, listener.endpoints);
        let encrypts = match (dialler.encryption, listener.encryption) {
            (one, other) if one != other => return Err(Disagreement::Settings(one, other)),
            (Encryption::Off, _) => false,
            (Encryption::BetweenHosts, _) if stays => false,
            _ => dialler.is_tcp || listener.is_tcp,
        };
        match encrypts {
            true if !dialler.can_encrypt => Err(Disagreement::DiallerCannot),
            true if !listener.can_encrypt => Err(Disagreement::ListenerCannot),
            _ => Ok(encrypts),
        }
    }
}

impl Disagreement {
    pub fn describe(self, dialler: &str, listener: &str) -> String {
        let unable = |who| format!("traffic between hosts is encrypted, but {who} {REBUILD}");
        match self {
            Self::Settings(one, other) => {
                format!("{dialler} {one}, but {listener} {other}; give every rank the same setting")
            }
            Self::DiallerCannot => unable(dialler),
            Self::ListenerCannot => unable(listener),
        }
    }

    /// The error of a rendezvous in which `rank` dialled rank 0.
    pub fn at_rendezvous(self, rank: usize) -> Error {
        let message = self.describe(&format!("rank {rank}"), "rank 0");
        let culprit = if self == Self::ListenerCannot {
            0
        } else {
            rank
        };
        Error::new(ErrorKind::Config, "rendezvous", message).blaming([culprit])
    }
}

#[cfg(test)]
mod tests {
    use super::{Encryption::*, *};

    const LOOPBACK: Terms = Terms {
        encryption: BetweenHosts,
        can_encrypt: true,
        is_tcp: true,
        stays_on: Some(1),
        endpoints: 7,
    };

    #[test]
    fn only_what_surely_stays_on_the_host_is_plain_by_default() {
        let changed = |change: fn(&mut Terms)| {
            let mut terms = LOOPBACK;
            change(&mut terms);
            terms
        };
        assert_eq!(Terms::settle(LOOPBACK, LOOPBACK), Ok(false));
        for doubtful in [
            changed(|terms| terms.stays_on = None),
            changed(|terms| terms.stays_on = Some(2)),
            changed(|terms| terms.endpoints = 8),
        ] {
            assert_eq!(Terms::settle(LOOPBACK, doubtful), Ok(true));
            assert_eq!(Terms::settle(doubtful, LOOPBACK), Ok(true));
        }
        let unable = changed(|terms| (terms.can_encrypt, terms.stays_on) = (false, None));
        let refusals = [(unable, LOOPBACK), (LOOPBACK, unable)]
            .map(|(dialler, listener)| Terms::settle(dialler, listener).unwrap_err());
        assert_eq!(
            refusals,
            [Disagreement::DiallerCannot, Disagreement::ListenerCannot]
        );
        let unix = changed(|terms| (terms.encryption, terms.is_tcp) = (Everywhere, false));
        assert_eq!(Terms::settle(unix, unix), Ok(false));
    }
}
