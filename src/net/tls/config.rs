//! TLS with no certificates.
//!
//! Both ends make the same Ed25519 key from a seed that only the secret's holders can know, show
//! it as a raw public key (RFC 7250), and accept no other. TLS has each end sign its own
//! handshake with that key, so a proof cannot be passed on to another connection.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, ring};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme, SupportedCipherSuite, version::TLS13,
};
use std::sync::Arc;

/// With a seed after it, this is an Ed25519 key in PKCS #8 (RFC 8410).
const PKCS8: &[u8; 16] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

pub(super) fn dialler(
    seed: &[u8; 32],
    suite: SupportedCipherSuite,
) -> Result<Arc<ClientConfig>, Error> {
    let (provider, key, verifier) = parts(seed, suite)?;
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key)));
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config))
}

pub(super) fn listener(
    seed: &[u8; 32],
    suite: SupportedCipherSuite,
) -> Result<Arc<ServerConfig>, Error> {
    let (provider, key, verifier) = parts(seed, suite)?;
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

type Parts = (Arc<CryptoProvider>, Arc<CertifiedKey>, Arc<SameKey>);

fn parts(seed: &[u8; 32], suite: SupportedCipherSuite) -> Result<Parts, Error> {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum exchange, but builds in seconds"
    )]
    let provider = CryptoProvider {
        cipher_suites: vec![suite],
        kx_groups: vec![ring::kx_group::X25519],
        ..ring::default_provider()
    };
    let private = ring::sign::any_eddsa_type(&[&PKCS8[..], seed].concat().into())?;
    let public = private.public_key().ok_or(Error::NoCertificatesPresented)?;
    let public = CertificateDer::from(public.to_vec());
    let verifier = SameKey {
        public: public.clone(),
        algorithms: provider.signature_verification_algorithms,
    };
    let key = CertifiedKey::new(vec![public], private);
    Ok((provider.into(), key.into(), verifier.into()))
}

/// Accepts a peer that holds this end's own key.
#[derive(Debug)]
struct SameKey {
    public: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl SameKey {
    fn check(&self, shown: &CertificateDer<'_>) -> Result<(), Error> {
        match *shown == self.public {
            true => Ok(()),
            false => Err(CertificateError::ApplicationVerificationFailure.into()),
        }
    }
}

/// The methods that rustls's two traits have in common.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            rustls::crypto::verify_tls13_signature_with_raw_key(
                message,
                &self.public.as_ref().into(),
                signature,
                &self.algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(shown).map(|()| ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(shown).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures!();
}
