//! How connections to and from the cluster are protected: not at all, or by mutual TLS.
//!
//! A cluster has no mixed mode, so this one choice decides the scheme of every URL, whatever PD advertises.
//! One certificate serves as client and as server. A caller whose name is not allowed is dropped after the
//! handshake, before any request of its is read.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};
use tokio_rustls::server::TlsStream;
use tonic::transport::server::{Router, TcpIncoming};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;

use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A connection that answers no ping for this long is dead.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Further callers wait in the listener's backlog.
const MAX_HANDSHAKES: usize = 256;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// The PEM files of mutual TLS.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    /// The authorities that sign the cluster's certificates.
    pub ca: PathBuf,
    /// Our certificate, followed by any intermediates.
    pub cert: PathBuf,
    /// Its private key.
    pub key: PathBuf,
}

/// The protection of every connection. The default is none.
#[derive(Clone, Default)]
pub struct Security(Option<Arc<Tls>>);

struct Tls {
    grpc: ClientTlsConfig,
    http_authorities: Vec<reqwest::Certificate>,
    http_identity: reqwest::Identity,
    acceptor: TlsAcceptor,
    allowed_names: Vec<String>,
}

impl std::fmt::Debug for Security {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.0.is_some() { "mutual TLS" } else { "plain text" })
    }
}

impl Security {
    /// Reads the files, once. Callers must have one of `allowed_names` as their common name, if any is given.
    pub fn mutual_tls(files: &TlsFiles, allowed_names: Vec<String>) -> Result<Self> {
        let (ca, authorities) = read_pem::<CertificateDer>(&files.ca, "certificate")?;
        let (cert, chain) = read_pem::<CertificateDer>(&files.cert, "certificate")?;
        let (key, mut keys) = read_pem::<PrivateKeyDer>(&files.key, "unencrypted private key")?;
        let build = || {
            let mut roots = RootCertStore::empty();
            authorities.into_iter().try_for_each(|authority| roots.add(authority))?;
            #[expect(
                deprecated,
                reason = "ring lacks post-quantum key exchange, but it is what our clients use"
            )]
            let provider = Arc::new(ring::default_provider());
            let callers =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
            let mut server = ServerConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()?
                .with_client_cert_verifier(callers)
                .with_single_cert(chain, keys.swap_remove(0))?;
            // TiDB polls the status pages over HTTP/1.1.
            server.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
            Ok::<_, Cause>(Tls {
                grpc: ClientTlsConfig::new()
                    .ca_certificate(Certificate::from_pem(&ca))
                    .identity(Identity::from_pem(&cert, &key)),
                http_authorities: reqwest::Certificate::from_pem_bundle(&ca)?,
                http_identity: reqwest::Identity::from_pem(&[&cert[..], b"\n", &key[..]].concat())?,
                acceptor: Arc::new(server).into(),
                allowed_names,
            })
        };
        let tls = build().map_err(|cause| {
            let [ca, cert, key] = [&files.ca, &files.cert, &files.key].map(|path| path.display());
            Error::Refused(format!("cannot use {ca}, {cert} and {key} for TLS: {cause}"))
        })?;
        Ok(Self(Some(Arc::new(tls))))
    }

    /// Takes calls on `listener`, for ever.
    pub async fn serve(&self, router: Router, listener: TcpListener) -> Result<(), tonic::transport::Error> {
        let connections = TcpIncoming::from(listener).with_nodelay(Some(true));
        let Some(tls) = &self.0 else { return router.serve_with_incoming(connections).await };
        let admit = |connection| tls.clone().admit(connection);
        router.serve_with_incoming(connections.map(admit).buffer_unordered(MAX_HANDSHAKES)).await
    }

    /// The URL of a server, given as `host:port` or as a URL.
    pub(crate) fn url(&self, address: &str) -> Result<String> {
        match (address.split_once("://"), &self.0) {
            (None, None) => Ok(format!("http://{address}")),
            (None, Some(_)) => Ok(format!("https://{address}")),
            (Some(("http", _)), None) | (Some(("https", _)), Some(_)) => Ok(address.to_owned()),
            (Some(("https", _)), None) => {
                Err(Error::Refused(format!("{address} needs TLS, and no certificate was given")))
            }
            (Some(_), _) => Err(Error::Refused(format!("cannot reach {address} by {self:?}"))),
        }
    }

    /// A channel that connects on first use, and again after a failure.
    pub(crate) fn dial(&self, address: &str) -> Result<Channel> {
        let malformed = |_| Error::Refused(format!("`{address}` is not an address of the form host:port"));
        let mut endpoint = Endpoint::from_shared(self.url(address)?).map_err(malformed)?;
        if let Some(tls) = &self.0 {
            endpoint = endpoint.tls_config(tls.grpc.clone()).map_err(malformed)?;
        }
        Ok(endpoint.connect_timeout(CONNECT_TIMEOUT).http2_keep_alive_interval(KEEP_ALIVE).connect_lazy())
    }

    pub(crate) fn http_client(&self) -> Result<reqwest::Client> {
        let mut builder = reqwest::Client::builder().no_proxy().connect_timeout(CONNECT_TIMEOUT);
        if let Some(tls) = &self.0 {
            builder = builder.https_only(true).identity(tls.http_identity.clone());
            builder =
                tls.http_authorities.iter().cloned().fold(builder, |all, one| all.add_root_certificate(one));
        }
        builder.build().map_err(|error| Error::Refused(format!("cannot make an HTTP client: {error}")))
    }
}

impl Tls {
    /// The server passes over a connection that fails here, and goes on.
    async fn admit(
        self: Arc<Self>,
        connection: std::io::Result<TcpStream>,
    ) -> Result<TlsStream<TcpStream>, Cause> {
        let connection = connection?;
        let caller = connection.peer_addr()?;
        let handshake = async {
            let stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, self.acceptor.accept(connection)).await??;
            let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
            self.check_name(certificate.ok_or("it sent no certificate")?)?;
            Ok::<_, Cause>(stream)
        };
        handshake.await.inspect_err(|cause| tracing::warn!("refused a connection from {caller}: {cause}"))
    }

    fn check_name(&self, certificate: &CertificateDer) -> Result<(), Cause> {
        if self.allowed_names.is_empty() {
            return Ok(());
        }
        let parsed = x509_cert::Certificate::from_der(certificate).map_err(|error| error.to_string())?;
        let subject = parsed.tbs_certificate.subject;
        let attributes = subject.0.iter().flat_map(|part| part.0.iter());
        let mut names = attributes.filter(|attribute| attribute.oid == COMMON_NAME);
        if names.any(|name| self.allowed_names.iter().any(|allowed| allowed.as_bytes() == name.value.value()))
        {
            return Ok(());
        }
        Err(format!("the common name of `{subject}` is not among those allowed").into())
    }
}

/// A file's text, and the one or more items of a kind that it holds.
fn read_pem<T: PemObject>(path: &Path, kind: &str) -> Result<(Vec<u8>, Vec<T>)> {
    let refuse =
        |cause: &dyn std::fmt::Display| Error::Refused(format!("cannot read {}: {cause}", path.display()));
    let text = std::fs::read(path).map_err(|error| refuse(&error))?;
    match T::pem_slice_iter(&text).collect::<Result<Vec<T>, _>>() {
        Ok(items) if !items.is_empty() => Ok((text, items)),
        Ok(_) | Err(_) => Err(refuse(&format!("it holds no {kind} in PEM form"))),
    }
}

#[cfg(test)]
mod tests {
    use axum::routing::get;
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
    use tideline_proto::kvrpcpb::StoreSafeTsRequest;
    use tideline_proto::tikvpb::tikv_client::TikvClient;
    use tideline_proto::tikvpb::tikv_server::{Tikv, TikvServer};
    use tonic::service::Routes;

    use super::*;

    struct Authority {
        issuer: CertifiedIssuer<'static, KeyPair>,
        dir: tempfile::TempDir,
    }

    impl Authority {
        fn new() -> Self {
            let mut params = CertificateParams::default();
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
            Self { issuer, dir: tempfile::tempdir().unwrap() }
        }

        fn issue(&self, name: &str) -> TlsFiles {
            let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
            params.distinguished_name.push(DnType::CommonName, name);
            let key = KeyPair::generate().unwrap();
            let write = |kind: &str, text: String| {
                let path = self.dir.path().join(format!("{name}.{kind}"));
                std::fs::write(&path, text).unwrap();
                path
            };
            TlsFiles {
                ca: write("ca", self.issuer.pem()),
                cert: write("cert", params.signed_by(&key, &self.issuer).unwrap().pem()),
                key: write("key", key.serialize_pem()),
            }
        }
    }

    struct Store;

    impl Tikv for Store {}

    fn secured(files: &TlsFiles) -> Security {
        Security::mutual_tls(files, Vec::new()).unwrap()
    }

    async fn start(security: Security) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let routes = Routes::new(TikvServer::new(Store)).into_axum_router().route("/config", get("{}"));
        let router = tonic::transport::Server::builder().accept_http1(true).add_routes(routes.into());
        tokio::spawn(async move { security.serve(router, listener).await });
        address
    }

    /// Whether a gRPC call and an HTTP request each reach the server's handlers.
    async fn reaches(caller: &Security, address: &str) -> [bool; 2] {
        let mut client = TikvClient::new(caller.dial(address).unwrap());
        let status = client.get_store_safe_ts(StoreSafeTsRequest::default()).await.unwrap_err();
        let page = caller.http_client().unwrap().get(caller.url(address).unwrap() + "/config").send().await;
        [status.code() == tonic::Code::Unimplemented, page.is_ok_and(|page| page.status().is_success())]
    }

    #[tokio::test]
    async fn only_callers_with_an_allowed_name_from_the_clusters_authority_get_in() {
        let (ours, theirs) = (Authority::new(), Authority::new());
        let files = ours.issue("replica");
        let strict = start(Security::mutual_tls(&files, vec!["tidb".into(), "tikv".into()]).unwrap()).await;
        let open = start(secured(&files)).await;
        let _never_shakes_hands = TcpStream::connect(&strict).await.unwrap();
        let cases = [
            ("no TLS", Security::default(), false, false),
            (
                "another authority",
                secured(&TlsFiles { ca: files.ca.clone(), ..theirs.issue("tikv") }),
                false,
                false,
            ),
            (
                "distrusts us",
                secured(&TlsFiles { ca: theirs.issue("x").ca, ..ours.issue("tidb") }),
                false,
                false,
            ),
            ("another name", secured(&ours.issue("tikv2")), false, true),
            ("an allowed name", secured(&ours.issue("tikv")), true, true),
        ];
        for (case, caller, by_name, by_authority) in cases {
            assert_eq!(reaches(&caller, &strict).await, [by_name; 2], "{case}");
            assert_eq!(reaches(&caller, &open).await, [by_authority; 2], "{case}");
        }
    }

    #[test]
    fn unusable_files_are_named_and_no_url_changes_the_protection() {
        let authority = Authority::new();
        let (files, other) = (authority.issue("a"), authority.issue("b"));
        let cases = [
            (TlsFiles { ca: authority.dir.path().join("missing"), ..files.clone() }, "missing"),
            (TlsFiles { cert: files.key.clone(), ..files.clone() }, "a.key: it holds no certificate"),
            (
                TlsFiles { key: files.cert.clone(), ..files.clone() },
                "a.cert: it holds no unencrypted private key",
            ),
            (TlsFiles { key: other.key, ..files.clone() }, "b.key for TLS"),
        ];
        for (files, expected) in cases {
            let error = Security::mutual_tls(&files, Vec::new()).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
        assert!(secured(&files).url("http://pd:2379").is_err());
        assert!(Security::default().url("https://pd:2379").is_err());
    }
}
