//! A registry in etcd, through the JSON gateway of its version 3 API.

use std::io::Read;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use jumpjack_base::{InputFile, lock};
use jumpjack_error::{Context, Error, ErrorKind, Result};
use reqwest::blocking::Client;
use reqwest::{Certificate, Identity, Url};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Change;
use crate::ballots::Record;
use crate::cipher::Signer;
use crate::key::Key;

const PATIENCE: Duration = Duration::from_secs(3);
const MAX_ANSWER: u64 = 64 << 10;

/// One host's way into etcd. All are PEM files.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct EtcdAccess {
    /// The authorities that may vouch for etcd, in place of the system's.
    pub authority: Option<PathBuf>,
    /// This host's certificate, and its private key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

pub struct Etcd {
    client: Client,
    endpoints: Vec<Url>,
    /// The one that answered last.
    preferred: AtomicUsize,
    /// The revision of a swap that had no answer. It may be done yet, for as long as that is the record's.
    unanswered: Mutex<Value>,
    key: String,
    signer: Signer,
}

impl Etcd {
    pub fn new(key: &Key, access: &EtcdAccess, signer: Signer) -> Result<Self> {
        let parse = |text: &String| endpoint(text).context(|| "cannot use the registry's URL");
        let endpoints: Vec<_> = key.registry.iter().map(parse).collect::<Result<_>>()?;
        let needs_authorities =
            access.authority.is_none() && endpoints.iter().any(|it| it.scheme() == "https");
        jumpjack_registry::set_up_clients(needs_authorities)?;
        let mut client = (Client::builder().timeout(PATIENCE).no_proxy())
            .redirect(reqwest::redirect::Policy::none());
        if let Some(path) = &access.authority {
            let found = Certificate::from_pem_bundle(pem(path)?.as_bytes()).ok();
            let found = found.filter(|it| !it.is_empty());
            client = client.tls_certs_only(
                found.ok_or_else(|| not_pem(&format!("{path:?} holds no certificate")))?,
            );
        } else if !needs_authorities {
            client = client.tls_certs_only([]);
        }
        if let Some((certificate, key)) = &access.identity {
            let identity =
                Identity::from_pem(format!("{}\n{}", pem(certificate)?, pem(key)?).as_bytes());
            let cause = format!("{certificate:?} and {key:?} are not a certificate and its key");
            client = client.identity(identity.map_err(|_| not_pem(&cause))?);
        }
        Ok(Self {
            client: (client.build().map_err(|it| Error::new(causes(&it))))
                .context(|| "cannot set up a client for etcd")?,
            endpoints,
            preferred: 0.into(),
            unanswered: Mutex::default(),
            key: BASE64.encode(format!("jumpjack/volumes/{}", key.id())),
            signer,
        })
    }

    /// With its revision. etcd's reads are linearizable unless a client asks for less.
    pub fn read(&self) -> Result<(Option<Record>, Value)> {
        let answer = self.call("range", &json!({"key": self.key}))?;
        let Some(pair) = answer.pointer("/kvs/0") else {
            return Ok((None, "0".into()));
        };
        let bytes = pair["value"].as_str().and_then(|it| BASE64.decode(it).ok());
        let record = bytes.and_then(|it| self.signer.verify(&it)).ok_or_else(|| {
            Error::new("its record in etcd was not written with its key")
                .with_kind(ErrorKind::Invalid)
                .help("delete the record under jumpjack/volumes/, and see `jumpjack volume recover`")
        })?;
        Ok((Some(record), pair["mod_revision"].clone()))
    }

    pub fn replace(&self, change: &mut Change) -> Result<Record> {
        loop {
            let (old, revision) = self.read()?;
            let record = change(old.as_ref())?;
            let swap = json!({
                "compare": [{"key": self.key, "target": "MOD", "result": "EQUAL", "mod_revision": revision}],
                "success": [{"request_put": {"key": self.key, "value": BASE64.encode(self.signer.sign(&record))}}],
            });
            let is_needless = Some(&record) == old.as_ref() && *lock(&self.unanswered) != revision;
            let send = || {
                self.call("txn", &swap)
                    .inspect_err(|_| *lock(&self.unanswered) = revision)
            };
            if is_needless || send()?["succeeded"] == true {
                return Ok(record);
            }
        }
    }

    /// A swap that is sent twice is done at most once, since the first changes the revision.
    fn call(&self, method: &str, request: &Value) -> Result<Value> {
        let (first, count) = (self.preferred.load(Relaxed), self.endpoints.len());
        let mut failures = Vec::new();
        for at in (first..first + count).map(|it| it % count) {
            match self.ask(&self.endpoints[at], method, request) {
                Ok(answer) => {
                    self.preferred.store(at, Relaxed);
                    return Ok(answer);
                }
                Err(cause) => failures.push(format!("{}: {cause}", self.endpoints[at])),
            }
        }
        Err(Error::new(format!(
            "etcd does not answer at {}",
            failures.join(", nor at ")
        ))
        .with_kind(ErrorKind::Unavailable)
        .help("start etcd, or correct the URLs in the volume's key file, or its certificates"))
    }

    fn ask(&self, endpoint: &Url, method: &str, request: &Value) -> Result<Value, String> {
        let url = endpoint
            .join(&format!("v3/kv/{method}"))
            .expect("it is a plain path");
        let response = self.client.post(url).body(request.to_string()).send();
        let response = response.map_err(|it| causes(&it.without_url()))?;
        let status = response.status();
        let answer: Value = serde_json::from_reader(response.take(MAX_ANSWER)).unwrap_or_default();
        match status.is_success() && answer.get("header").is_some() {
            true => Ok(answer),
            false => Err(format!(
                "{status}, {}",
                answer["error"].as_str().unwrap_or("not in etcd's JSON")
            )),
        }
    }
}

/// Whoever could answer in etcd's place could give an old record.
fn endpoint(text: &str) -> Result<Url> {
    let invalid = |cause, help| Err(Error::new(cause).with_kind(ErrorKind::Invalid).help(help));
    let Some(url) = Url::parse(text.trim())
        .ok()
        .filter(|it| matches!(it.scheme(), "http" | "https"))
    else {
        return invalid(
            "it is neither http nor https",
            "write it as https://HOST:2379",
        );
    };
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    if url.scheme() == "http"
        && host != "localhost"
        && !host.parse().is_ok_and(|it: IpAddr| it.is_loopback())
    {
        return invalid(
            "over http, anyone on the network could roll the volume back",
            "give etcd a certificate, and use https",
        );
    }
    if !url.username().is_empty() || url.password().is_some() {
        return invalid("it has a login", "use a client certificate");
    }
    Ok(url)
}

fn pem(path: &Path) -> Result<String> {
    InputFile::open(path)?.text(1)
}

fn not_pem(cause: &str) -> Error {
    (Error::new(cause).with_kind(ErrorKind::Invalid))
        .help("give the PEM files that etcdctl would take")
}

/// The client's outer errors say only that a request failed.
fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let innermost = std::iter::successors(Some(error), |it| it.source()).last();
    innermost.unwrap_or(error).to_string()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_swap_that_had_no_answer_is_overtaken_even_by_a_change_of_nothing() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let key = Key::generate("a", 1 << 20, vec![url]).unwrap();
        let signer = Signer::new(&key, "record");
        let pair =
            json!({"value": BASE64.encode(signer.sign(&Record::default())), "mod_revision": "5"});
        let answer = json!({"header": {}, "succeeded": true, "kvs": [pair]});
        let answer = move |status| {
            let (client, mut line) = (listener.accept().unwrap().0, String::new());
            let mut client = BufReader::new(client);
            client.read_line(&mut line).unwrap();
            write!(client.get_ref(), "HTTP/1.0 {status} -\r\n\r\n{answer}").unwrap();
            client
                .get_ref()
                .shutdown(std::net::Shutdown::Write)
                .unwrap();
            let _ = client.read_to_end(&mut Vec::new());
            line.contains("txn")
        };
        let gateway = std::thread::spawn(move || [200, 200, 503, 200, 200].map(answer));
        let etcd = Etcd::new(&key, &EtcdAccess::default(), signer).unwrap();
        let store = |ballot| {
            etcd.replace(&mut |_| {
                Ok(Record {
                    ballot,
                    ..Record::default()
                })
            })
            .is_ok()
        };
        assert_eq!([0, 1, 0].map(store), [true, false, true]);
        // For a swap that has not come, this stands in with a read.
        let _ = etcd.read();
        assert_eq!(gateway.join().unwrap(), [false, false, true, false, true]);
    }
}
