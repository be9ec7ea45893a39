//! TLS 1.3 between members. Each end proves a raw public key (RFC 7250) that comes from the volume's
//! secret, so there is no certificate to issue or renew.

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Instant;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, ConnectionCommon, DigitallySignedStruct,
    DistinguishedName, Error, ServerConfig, ServerConnection, SignatureScheme, StreamOwned,
};

use crate::key::Key;

/// The version of the wire's format. Ends that have none in common part in the handshake.
const PROTOCOL: &[u8] = b"jumpjack-volume/1";
/// What comes before the seed in an Ed25519 key (RFC 8410).
const PKCS8_PREFIX: [u8; 16] = [
    0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20,
];
const BUFFER: usize = 256 << 10;

pub type Stream<C> = StreamOwned<C, Socket>;

#[derive(Clone)]
pub struct Tls {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Tls {
    pub fn new(key: &Key) -> Self {
        #[expect(deprecated, reason = "ring lacks only post-quantum key exchange")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let [primary, backup] = ["primary", "backup"].map(|role| {
            let der = PrivatePkcs8KeyDer::from([&PKCS8_PREFIX[..], &key.derive(role)].concat());
            let private = provider
                .key_provider
                .load_private_key(der.into())
                .expect("any seed is a key");
            let public = private.public_key().expect("Ed25519 has one").to_vec();
            Arc::new(CertifiedKey::new(vec![public.into()], private))
        });
        let peer = |it: &CertifiedKey| Arc::new(Peer(it.cert[0].clone(), provider.clone()));
        let versions = [&rustls::version::TLS13];
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)
            .expect("ring has TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(peer(&backup))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                primary.clone(),
            )));
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)
            .expect("ring has TLS 1.3")
            .with_client_cert_verifier(peer(&primary))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(backup)));
        (client.alpn_protocols, server.alpn_protocols) =
            (vec![PROTOCOL.into()], vec![PROTOCOL.into()]);
        (
            client.resumption,
            client.enable_sni,
            server.send_tls13_tickets,
        ) = (Resumption::disabled(), false, 0);
        Self {
            client: client.into(),
            server: server.into(),
        }
    }

    pub fn connect(
        &self,
        socket: TcpStream,
        deadline: Instant,
    ) -> io::Result<Stream<ClientConnection>> {
        let name = ServerName::try_from("backup").expect("it is a name");
        let mut connection =
            ClientConnection::new(self.client.clone(), name).map_err(io::Error::other)?;
        let socket = shake_hands(&mut connection, socket, deadline)?;
        Ok(StreamOwned::new(connection, socket))
    }

    pub fn accept(
        &self,
        socket: TcpStream,
        deadline: Instant,
    ) -> io::Result<Stream<ServerConnection>> {
        let mut connection =
            ServerConnection::new(self.server.clone()).map_err(io::Error::other)?;
        let socket = shake_hands(&mut connection, socket, deadline)?;
        Ok(StreamOwned::new(connection, socket))
    }
}

/// It leaves the socket without a time limit.
fn shake_hands<D>(
    connection: &mut ConnectionCommon<D>,
    socket: TcpStream,
    deadline: Instant,
) -> io::Result<Socket> {
    socket.set_nodelay(true)?;
    let mut socket = Socket {
        stream: BufReader::with_capacity(BUFFER, socket),
        deadline: Some(deadline),
    };
    connection.set_buffer_limit(Some(BUFFER));
    connection.complete_io(&mut socket).map_err(|error| {
        let cause = match error.get_ref().and_then(|it| it.downcast_ref()) {
            Some(Error::InvalidCertificate(_)) => "it does not have this volume's key",
            Some(
                Error::AlertReceived(rustls::AlertDescription::NoApplicationProtocol)
                | Error::NoApplicationProtocol,
            ) => "it speaks another version of the protocol",
            _ => return error,
        };
        io::Error::new(io::ErrorKind::PermissionDenied, cause)
    })?;
    socket.deadline = None;
    socket.tcp().set_read_timeout(None).map(|()| socket)
}

/// Buffered, since rustls reads 4 KiB at a time.
pub struct Socket {
    stream: BufReader<TcpStream>,
    /// For the whole handshake, which a stranger could else draw out byte by byte.
    deadline: Option<Instant>,
}

impl Socket {
    pub fn tcp(&self) -> &TcpStream {
        self.stream.get_ref()
    }
}

impl Read for Socket {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if let Some(deadline) = self.deadline {
            let left = deadline.checked_duration_since(Instant::now());
            self.tcp()
                .set_read_timeout(Some(left.ok_or(io::ErrorKind::TimedOut)?))?;
        }
        self.stream.read(bytes).map_err(timed_out)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        // rustls hides the first failure of a write, and the second must not take as long again.
        (self.tcp().write_vectored(slices).map_err(timed_out)).inspect_err(|error| {
            if error.kind() != io::ErrorKind::Interrupted {
                let _ = self.tcp().shutdown(std::net::Shutdown::Both);
            }
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Linux reports a socket's time limit as if it did not block, and rustls would try again.
fn timed_out(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
        _ => error,
    }
}

/// Accepts one public key.
#[derive(Debug)]
struct Peer(CertificateDer<'static>, Arc<CryptoProvider>);

impl Peer {
    fn check(&self, offered: &CertificateDer) -> Result<(), Error> {
        (*offered == self.0)
            .then_some(())
            .ok_or(CertificateError::UnknownIssuer.into())
    }
}

/// What the verifiers of both ends have in common.
macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &self.1.signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(
                message,
                &self.0.as_ref().into(),
                signed,
                algorithms,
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

impl ServerCertVerifier for Peer {
    fn verify_server_cert(
        &self,
        offered: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(offered)
            .map(|()| ServerCertVerified::assertion())
    }

    signatures!();
}

impl ClientCertVerifier for Peer {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        offered: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(offered)
            .map(|()| ClientCertVerified::assertion())
    }

    signatures!();
}
