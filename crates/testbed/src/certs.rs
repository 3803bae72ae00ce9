//! A certificate authority for one test.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use crate::dir::Dir;
use crate::program;

/// PEM files of a new authority, and of a server and a client that it has signed.
///
/// The server's certificate is for `localhost`, 127.0.0.1 and ::1. Clones share the files.
#[derive(Clone, Debug)]
pub struct Certs(Arc<Dir>);

impl Certs {
    /// Makes the keys and certificates with the `openssl` command.
    pub fn generate() -> Self {
        let dir = Dir::new();
        let request = |name: &str| {
            let mut openssl = Command::new(program::find("openssl", "openssl"));
            openssl
                .current_dir(dir.join(""))
                .args(
                    "req -x509 -nodes -days 30 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
                        .split(' '),
                )
                .args(["-subj", &format!("/CN=fencelock-test-{name}")])
                .args(["-keyout", &format!("{name}.key"), "-out", &format!("{name}.pem")]);
            openssl
        };
        program::run(&mut request("ca"));
        for name in ["server", "client"] {
            program::run(
                request(name)
                    .args(["-CA", "ca.pem", "-CAkey", "ca.key"])
                    .args(["-addext", "basicConstraints=critical,CA:FALSE"])
                    .args(["-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1,IP:::1"]),
            );
        }
        Self(Arc::new(dir))
    }

    /// The authority's certificate.
    pub fn ca(&self) -> PathBuf {
        self.0.join("ca.pem")
    }

    /// The server's certificate.
    pub fn server_cert(&self) -> PathBuf {
        self.0.join("server.pem")
    }

    /// The server's private key.
    pub fn server_key(&self) -> PathBuf {
        self.0.join("server.key")
    }

    /// The client's certificate.
    pub fn client_cert(&self) -> PathBuf {
        self.0.join("client.pem")
    }

    /// The client's private key.
    pub fn client_key(&self) -> PathBuf {
        self.0.join("client.key")
    }
}
