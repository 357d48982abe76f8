//! The server's keys, and what each allows.

use crate::error::{Kind, Result};
use axum::http::Uri;
use sha2::{Digest, Sha256};
use std::net::IpAddr;
use subtle::ConstantTimeEq;

#[derive(Clone, Copy, Debug)]
pub enum Role {
    Anyone,
    /// Generates, and reads the server's state.
    User,
    /// Also loads and unloads.
    Admin,
}

#[derive(Default)]
pub struct Access {
    api_keys: Vec<Key>,
    admin_keys: Vec<Key>,
    is_loopback: bool,
    /// Beside those of this machine. `*` is any.
    allowed_origins: Vec<String>,
}

/// Only a hash: it cannot leak, and comparing with it takes the same time for a key of any length.
struct Key([u8; 32]);

impl Key {
    fn new(flag: &str, text: &str) -> anyhow::Result<Self> {
        // A secret made from a file often ends in a line feed, which no header can carry.
        let text = text.trim();
        anyhow::ensure!(
            !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()),
            "{flag} must be printable ASCII without spaces"
        );
        Ok(Self(Sha256::digest(text).into()))
    }

    fn is(&self, text: &str) -> bool {
        self.0.ct_eq(&Sha256::digest(text.trim())).into()
    }
}

impl Access {
    pub fn new(
        api_keys: &[String],
        admin_keys: &[String],
        is_loopback: bool,
        allowed_origins: Vec<String>,
    ) -> anyhow::Result<Self> {
        let keys = |flag, texts: &[String]| -> anyhow::Result<_> {
            texts.iter().map(|text| Key::new(flag, text)).collect()
        };
        let (api_keys, admin_keys) =
            (keys("--api-key", api_keys)?, keys("--admin-key", admin_keys)?);
        Ok(Self { api_keys, admin_keys, is_loopback, allowed_origins })
    }

    pub fn is_key(&self, text: &str) -> bool {
        self.api_keys.iter().chain(&self.admin_keys).any(|key| key.is(text))
    }

    /// `origin` is that of the web page which sent the request, if one did.
    pub fn check(&self, role: Role, bearer: Option<&str>, origin: Option<&str>) -> Result<()> {
        let has_a_key = bearer.is_some_and(|bearer| self.is_key(bearer));
        let is_admin =
            bearer.is_some_and(|bearer| self.admin_keys.iter().any(|key| key.is(bearer)));
        let lacks = |flag| {
            Kind::Unauthorized
                .error(format!("send the server's {flag} as `Authorization: Bearer KEY`"))
        };
        match (role, &*self.api_keys, &*self.admin_keys) {
            (Role::Anyone, ..) | (Role::User, [], _) => Ok(()),
            (Role::User, ..) | (Role::Admin, [_, ..], []) => {
                has_a_key.then_some(()).ok_or_else(|| lacks("--api-key"))
            }
            (Role::Admin, [], []) if !self.is_loopback => Err(Kind::Forbidden.error(
                "without --admin-key or --api-key, adapters can be loaded and unloaded only while the server listens on loopback",
            )),
            // A page can point its own host name at loopback, but cannot hide where it came from.
            (Role::Admin, [], []) if origin.is_some_and(|origin| !self.trusts(origin)) => Err(Kind::Forbidden.error(
                "without a key, a web page can load and unload only if its Origin is this machine or a --cors-allow-origin",
            )),
            (Role::Admin, [], []) => Ok(()),
            (Role::Admin, ..) if is_admin => Ok(()),
            (Role::Admin, ..) if has_a_key => {
                Err(Kind::Forbidden.error("loading and unloading need the server's --admin-key"))
            }
            (Role::Admin, ..) => Err(lacks("--admin-key")),
        }
    }

    fn trusts(&self, origin: &str) -> bool {
        let is_local = |host: &str| {
            let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
            host == "localhost" || address.is_ok_and(|address| address.is_loopback())
        };
        self.allowed_origins.iter().any(|allowed| allowed == "*" || allowed == origin)
            || origin.parse::<Uri>().is_ok_and(|origin| origin.host().is_some_and(is_local))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(api_key: Option<&str>, admin_key: Option<&str>, is_loopback: bool) -> Access {
        let [api_keys, admin_keys] =
            [api_key, admin_key].map(|key| Vec::from_iter(key.map(Into::into)));
        Access::new(&api_keys, &admin_keys, is_loopback, vec!["https://app.example".into()])
            .unwrap()
    }

    /// The refusals of no key, a wrong one, the API key and the admin key.
    fn refusals(access: &Access, role: Role) -> [Option<Kind>; 4] {
        [None, Some("ap"), Some("api"), Some("admin")]
            .map(|bearer| access.check(role, bearer, None).err().map(|error| error.kind))
    }

    const NO_KEY: Option<Kind> = Some(Kind::Unauthorized);
    const REFUSED: Option<Kind> = Some(Kind::Forbidden);

    #[test]
    fn without_keys_only_a_server_on_loopback_loads_and_unloads() {
        assert_eq!(refusals(&access(None, None, true), Role::Admin), [None; 4]);
        let public = access(None, None, false);
        assert_eq!(refusals(&public, Role::Admin), [REFUSED; 4]);
        assert_eq!(refusals(&public, Role::User), [None; 4]);
        assert!(public.check(Role::Admin, None, None).unwrap_err().message.contains("loopback"));
    }

    #[test]
    fn without_keys_only_local_and_allowed_pages_load_and_unload() {
        let allows =
            |role, origin| access(None, None, true).check(role, None, Some(origin)).is_ok();
        for local in
            ["http://localhost:3000", "http://127.0.0.2", "http://[::1]:80", "https://app.example"]
        {
            assert!(allows(Role::Admin, local), "{local}");
        }
        for other in [
            "http://rebound.example:3000",
            "http://localhost.example",
            "http://127.0.0.1.example",
            "null",
            "",
        ] {
            assert!(allows(Role::User, other) && !allows(Role::Admin, other), "{other}");
        }
    }

    #[test]
    fn keys_count_wherever_the_server_listens() {
        for is_loopback in [true, false] {
            let api = access(Some("api"), None, is_loopback);
            assert_eq!(refusals(&api, Role::Anyone), [None; 4]);
            assert_eq!(refusals(&api, Role::User), [NO_KEY, NO_KEY, None, NO_KEY]);
            assert_eq!(refusals(&api, Role::Admin), [NO_KEY, NO_KEY, None, NO_KEY]);

            let admin = access(None, Some("admin\n"), is_loopback);
            assert_eq!(refusals(&admin, Role::User), [None; 4]);
            assert_eq!(refusals(&admin, Role::Admin), [NO_KEY, NO_KEY, NO_KEY, None]);

            let both = access(Some("api"), Some("admin"), is_loopback);
            assert_eq!(refusals(&both, Role::User), [NO_KEY, NO_KEY, None, None]);
            assert_eq!(refusals(&both, Role::Admin), [NO_KEY, NO_KEY, REFUSED, None]);
        }
    }

    #[test]
    fn a_key_that_no_client_could_send_is_refused_without_being_shown() {
        for key in ["", " ", "two words", "schlüssel"] {
            let error = Access::new(&[key.into()], &[], true, Vec::new()).err().unwrap();
            assert_eq!(error.to_string(), "--api-key must be printable ASCII without spaces");
        }
    }
}
