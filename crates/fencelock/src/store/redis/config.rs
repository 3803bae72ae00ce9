//! A Redis URL's settings, and dialling a server with them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::io::tcp::{TcpSettings, socket2::TcpKeepalive};
use redis::{
    Client, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo, ProtocolVersion,
    RedisConnectionInfo, RedisResult, TlsCertificates,
};

use super::keys::Keys;
use crate::Result;
use crate::address::{self, Address, Endpoint, Secret};
use crate::store::Context;

/// Which topology a URL names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    Plain,
    Sentinel,
    Cluster,
    Redlock,
}

impl Shape {
    /// The shape, and whether it speaks TLS.
    pub fn of(scheme: &str) -> Option<(Self, bool)> {
        let (family, shape) = scheme.split_once('+').unwrap_or((scheme, ""));
        let (family, tls) = match family {
            "rediss" | "valkeys" | "redlocks" => (&family[..family.len() - 1], true),
            _ => (family, false),
        };
        match (family, shape) {
            ("redis" | "valkey", "") => Some((Self::Plain, tls)),
            ("redis" | "valkey", "sentinel") => Some((Self::Sentinel, tls)),
            ("redis" | "valkey", "cluster") => Some((Self::Cluster, tls)),
            ("redlock", "") => Some((Self::Redlock, tls)),
            _ => None,
        }
    }
}

/// The hazards that the URL's `accept` opens.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Accept {
    pub restart: bool,
    pub failover: bool,
    pub eviction: bool,
}

/// What is shared with Redisson besides the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Redisson {
    Nothing,
    WakeUps,
    WakeUpsAndTokens,
}

#[derive(Clone)]
pub(super) struct Config {
    pub shape: Shape,
    pub context: Context,
    pub keys: Keys,
    pub accept: Accept,
    pub redisson: Redisson,
    /// The URL's `replicas`.
    pub replicas: Option<usize>,
    pub dialer: Dialer,
    /// What must hold across all of a client's connections.
    pub memory: Arc<Mutex<BTreeMap<Endpoint, Remembered>>>,
}

#[derive(Default)]
pub(super) struct Remembered {
    pub most_replicas: usize,
    pub run_id: Option<String>,
}

impl Config {
    pub fn take(
        address: &mut Address,
        shape: Shape,
        tls: bool,
        database: &str,
        context: Context,
    ) -> Result<Self> {
        let mut accept = Accept::default();
        for hazard in address.take_all("accept").iter().flat_map(|list| list.split(',')) {
            match hazard.trim().to_ascii_lowercase().as_str() {
                "restart" => accept.restart = true,
                "failover" => accept.failover = true,
                "eviction" => accept.eviction = true,
                _ => return Err(address::invalid("`accept` takes restart, failover and eviction")),
            }
        }
        let redisson = address.take("redisson")?.map(|value| value.trim().to_ascii_lowercase());
        let redisson = match (redisson.as_deref(), shape) {
            (None, _) => Redisson::WakeUps,
            (Some(_), Shape::Redlock) => {
                return Err(address::invalid("Redlock takes no `redisson`"));
            }
            (Some("fenced"), _) => Redisson::WakeUpsAndTokens,
            (Some("off"), _) => Redisson::Nothing,
            _ => return Err(address::invalid("`redisson` takes fenced or off")),
        };
        let database = match database.trim() {
            "" => 0,
            number => number
                .parse::<u16>()
                .map_err(|_| address::invalid("the database must be a number"))?,
        };
        if shape == Shape::Cluster && database != 0 {
            return Err(address::invalid("a Cluster has only database 0"));
        }
        let dialer = Dialer {
            user: address.user.clone(),
            password: address.password.clone(),
            database,
            tls: take_tls(address, tls)?,
        };
        Ok(Self {
            keys: Keys::new(address.take("prefix")?.unwrap_or_default(), shape == Shape::Cluster)?,
            replicas: address.take_parsed("replicas")?,
            shape,
            context,
            accept,
            redisson,
            dialer,
            memory: Arc::default(),
        })
    }

    /// The watchdog gives up on a connection soon enough to try another within the lease.
    pub fn for_watchdog(&self) -> Arc<Self> {
        let mut config = self.clone();
        let Context { timeout, lease, .. } = &mut config.context;
        *timeout = (*timeout).min((*lease / 4).max(Duration::from_millis(300)));
        Arc::new(config)
    }

    /// How long a server must have been up before it grants: by then every lease that it may have
    /// forgotten is over. The extra second covers the rounding of its uptime.
    pub fn grace(&self) -> Duration {
        self.context.lease.max(Duration::from_secs(10)) + Duration::from_secs(1)
    }
}

fn take_tls(address: &mut Address, tls: bool) -> Result<Option<TlsCertificates>> {
    let mut read = |key| match address.take(key)? {
        Some(_) if !tls => Err(address::invalid(format_args!(
            "`{key}` needs a TLS scheme, such as rediss:// or redlocks://"
        ))),
        Some(path) => std::fs::read(&path)
            .map(Some)
            .map_err(|error| address::invalid(format_args!("`{key}` {path:?}: {error}"))),
        None => Ok(None),
    };
    let (root_cert, cert, key) = (read("tls_ca")?, read("tls_cert")?, read("tls_key")?);
    let client_tls = match (cert, key) {
        (Some(client_cert), Some(client_key)) => Some(ClientTlsConfig { client_cert, client_key }),
        (None, None) => None,
        _ => return Err(address::invalid("`tls_cert` and `tls_key` go together")),
    };
    Ok(tls.then_some(TlsCertificates { client_tls, root_cert }))
}

/// How to log in to a server.
#[derive(Clone)]
pub(super) struct Dialer {
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub database: u16,
    pub tls: Option<TlsCertificates>,
}

impl Dialer {
    pub fn client(&self, endpoint: &Endpoint, protocol: ProtocolVersion) -> RedisResult<Client> {
        let mut login = RedisConnectionInfo::default()
            .set_db(self.database.into())
            .set_protocol(protocol)
            .set_skip_set_lib_name();
        if let Some(user) = &self.user {
            // Without a password nothing is sent, and the connection would be the default user's.
            login = login.set_username(user).set_password("");
        }
        if let Some(password) = &self.password {
            login = login.set_password(&password.0);
        }
        let (host, port) = (endpoint.host.clone(), endpoint.port);
        let address = match self.tls {
            Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            None => ConnectionAddr::Tcp(host, port),
        };
        let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(30));
        let info = address
            .into_connection_info()?
            .set_redis_settings(login)
            .set_tcp_settings(TcpSettings::default().set_nodelay(true).set_keepalive(keepalive));
        let Some(certificates) = &self.tls else { return Client::open(info) };
        // The redis crate uses the process's default provider, and rustls panics if it finds none
        // chosen and two compiled in. This leaves the application's own choice alone.
        #[allow(deprecated, reason = "an application that needs post-quantum TLS installs its own")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        Client::build_with_tls(info, certificates.clone())
    }
}
