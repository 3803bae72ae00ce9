//! Store URLs.
//!
//! No error here repeats the URL or a part that could belong to a password: a password with an
//! unescaped `/`, `?` or `#` spills into the host, the path and the options.

#[cfg(test)]
mod tests;

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use url::{Host, Url};

use crate::{Error, Result};

/// A password, which `Debug` does not show.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

/// A server's host (an IPv6 address without its brackets) and port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Endpoint {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// `scheme://user:password@host,host/path?option=value`, or `scheme:path?option=value`, decoded.
///
/// A store takes the options that it knows; any left over are an error.
pub(crate) struct Address {
    /// In lower case.
    pub scheme: String,
    pub user: Option<String>,
    /// From the URL, `?password_file=` or `?password_env=`.
    pub password: Option<Secret>,
    /// With its leading slash, if it has one.
    pub path: String,
    hosts: Vec<(String, Option<u16>)>,
    options: Vec<(String, String)>,
    known: Vec<String>,
    /// Whether a secret was written as an option, where an `&` would make the rest of it another.
    secret_in_query: bool,
}

pub(crate) fn invalid(cause: impl fmt::Display) -> Error {
    Error::invalid(format_args!("invalid store URL: {cause}"))
}

const ESCAPE_HINT: &str = "in a password, write / ? # and % as %2F %3F %23 and %25";

fn decode(text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded.map_err(|_| invalid(format_args!("an escape is not UTF-8; {ESCAPE_HINT}")))?.into())
}

fn parse_host(text: &str) -> Result<(String, Option<u16>)> {
    let url = Url::parse(&format!("store://{}", text.trim()))
        .map_err(|error| invalid(format_args!("{error}; {ESCAPE_HINT}")))?;
    let host = match url.host() {
        Some(Host::Ipv6(ip)) => ip.to_string(),
        Some(host) => decode(&host.to_string())?,
        None => return Err(invalid("a host is empty")),
    };
    Ok((host, url.port()))
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        let no_scheme =
            || invalid("it must start with a scheme, as redis://HOST or sqlite:PATH do");
        let (scheme, rest) = text.trim().split_once(':').ok_or_else(no_scheme)?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        // The `url` crate takes one host, so the list is cut out here and given to it host by host.
        let (authority, path) = match rest.strip_prefix("//") {
            Some(rest) => rest.split_at(rest.find('/').unwrap_or(rest.len())),
            None => ("", rest),
        };
        let (userinfo, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        // Only where a colon came first can a later `@` be the end of a password.
        if authority.contains(':') && query.contains('@')
            || !authority.is_empty() && path.contains('@')
            || hosts.contains('#')
        {
            return Err(invalid(format_args!(
                "it has a stray @ or #; {ESCAPE_HINT}, and elsewhere write @ as %40"
            )));
        }
        let (user, password) = userinfo.split_once(':').unwrap_or((userinfo, ""));
        let mut address = Self {
            scheme: scheme.to_ascii_lowercase(),
            user: Some(decode(user)?).filter(|user| !user.is_empty()),
            password: None,
            path: decode(path)?,
            hosts: hosts.split_terminator(',').map(parse_host).collect::<Result<_>>()?,
            options: Vec::new(),
            known: Vec::new(),
            secret_in_query: false,
        };
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            address.options.push((decode(key)?.trim().to_ascii_lowercase(), decode(value)?));
        }
        let inline = Some(Secret(decode(password)?)).filter(|secret| !secret.0.is_empty());
        address.password = match (inline, address.take_secret("password")?) {
            (Some(_), Some(_)) => return Err(invalid("it gives the password twice")),
            (inline, option) => inline.or(option),
        };
        Ok(address)
    }

    /// The hosts, of which there is at least one.
    pub fn endpoints(&self, default_port: u16) -> Result<Vec<Endpoint>> {
        if self.hosts.is_empty() {
            return Err(invalid(format_args!("it names no host, as {}://HOST does", self.scheme)));
        }
        let endpoint = |(host, port): &(String, Option<u16>)| Endpoint {
            host: host.clone(),
            port: port.unwrap_or(default_port),
        };
        Ok(self.hosts.iter().map(endpoint).collect())
    }

    pub fn has_hosts(&self) -> bool {
        !self.hosts.is_empty()
    }

    /// Takes every value given for an option.
    pub fn take_all(&mut self, key: &str) -> Vec<String> {
        self.known.push(key.to_owned());
        self.options.extract_if(.., |(given, _)| given == key).map(|(_, value)| value).collect()
    }

    /// Takes an option that may be given once.
    pub fn take(&mut self, key: &str) -> Result<Option<String>> {
        let mut values = self.take_all(key);
        if values.len() > 1 {
            return Err(invalid(format_args!("it gives `{key}` twice")));
        }
        Ok(values.pop())
    }

    pub fn take_parsed<T>(&mut self, key: &str) -> Result<Option<T>>
    where
        T: FromStr<Err: fmt::Display>,
    {
        let parse = |value: String| {
            value.trim().parse().map_err(|error| invalid(format_args!("`{key}`: {error}")))
        };
        self.take(key)?.map(parse).transpose()
    }

    pub fn take_duration(&mut self, key: &str) -> Result<Option<Duration>> {
        Ok(self.take_parsed::<humantime::Duration>(key)?.map(Into::into))
    }

    /// Takes a secret from `KEY`, the file named by `KEY_file` or the variable named by `KEY_env`.
    pub fn take_secret(&mut self, key: &str) -> Result<Option<Secret>> {
        let (file_key, env_key) = (format!("{key}_file"), format!("{key}_env"));
        let secret = match (self.take(key)?, self.take(&file_key)?, self.take(&env_key)?) {
            (None, None, None) => return Ok(None),
            (Some(secret), None, None) => {
                self.secret_in_query = true;
                secret
            }
            (None, Some(path), None) => std::fs::read_to_string(&path)
                .map_err(|error| invalid(format_args!("`{file_key}` {path:?}: {error}")))?,
            (None, None, Some(variable)) => std::env::var(variable.trim()).map_err(|_| {
                invalid(format_args!("`{env_key}` names a variable that is not set, or not UTF-8"))
            })?,
            _ => return Err(invalid(format_args!("give one of {key}, {file_key} and {env_key}"))),
        };
        match secret.trim_end_matches(['\r', '\n']) {
            "" => Err(invalid(format_args!("the {key} is empty"))),
            secret => Ok(Some(Secret(secret.to_owned()))),
        }
    }

    /// Fails on an option that nobody took: a misspelt safety setting must not pass unseen.
    pub fn finish(mut self) -> Result<()> {
        let Some((key, _)) = self.options.first() else { return Ok(()) };
        let plain = key.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        let spilt =
            self.secret_in_query || self.options.iter().any(|(_, value)| value.contains('@'));
        let key = if plain && !spilt { format!(" `{key}`") } else { String::new() };
        self.known.sort();
        Err(invalid(format_args!(
            "unknown option{key}; {} takes {}",
            self.scheme,
            self.known.join(", ")
        )))
    }
}
