//! The server's keys, and what each allows.

use crate::error::{Kind, Result};
use sha2::{Digest, Sha256};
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
    api_key: Option<Key>,
    admin_key: Option<Key>,
    is_loopback: bool,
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
    pub fn configure(
        &mut self,
        api_key: Option<&str>,
        admin_key: Option<&str>,
        is_loopback: bool,
    ) -> anyhow::Result<()> {
        self.api_key = api_key.map(|key| Key::new("--api-key", key)).transpose()?;
        self.admin_key = admin_key.map(|key| Key::new("--admin-key", key)).transpose()?;
        self.is_loopback = is_loopback;
        Ok(())
    }

    pub fn is_key(&self, text: &str) -> bool {
        [&self.api_key, &self.admin_key].into_iter().flatten().any(|key| key.is(text))
    }

    pub fn check(&self, role: Role, bearer: Option<&str>) -> Result<()> {
        let has_a_key = bearer.is_some_and(|bearer| self.is_key(bearer));
        let lacks = |flag| {
            Kind::Unauthorized
                .error(format!("send the server's {flag} as `Authorization: Bearer KEY`"))
        };
        match (role, &self.api_key, &self.admin_key) {
            (Role::Anyone, ..) | (Role::User, None, _) => Ok(()),
            (Role::User, Some(_), _) | (Role::Admin, Some(_), None) => {
                has_a_key.then_some(()).ok_or_else(|| lacks("--api-key"))
            }
            (Role::Admin, _, Some(key)) if bearer.is_some_and(|bearer| key.is(bearer)) => Ok(()),
            (Role::Admin, _, Some(_)) if has_a_key => {
                Err(Kind::Forbidden.error("loading and unloading need the server's --admin-key"))
            }
            (Role::Admin, _, Some(_)) => Err(lacks("--admin-key")),
            (Role::Admin, None, None) if self.is_loopback => Ok(()),
            (Role::Admin, None, None) => Err(Kind::Forbidden.error(
                "without --admin-key or --api-key, adapters can be loaded and unloaded only while the server listens on loopback",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(api_key: Option<&str>, admin_key: Option<&str>, is_loopback: bool) -> Access {
        let mut access = Access::default();
        access.configure(api_key, admin_key, is_loopback).unwrap();
        access
    }

    /// The refusals of no key, a wrong one, the API key and the admin key.
    fn refusals(access: &Access, role: Role) -> [Option<Kind>; 4] {
        [None, Some("ap"), Some("api"), Some("admin")]
            .map(|bearer| access.check(role, bearer).err().map(|error| error.kind))
    }

    const NO_KEY: Option<Kind> = Some(Kind::Unauthorized);
    const REFUSED: Option<Kind> = Some(Kind::Forbidden);

    #[test]
    fn without_keys_only_a_server_on_loopback_loads_and_unloads() {
        assert_eq!(refusals(&access(None, None, true), Role::Admin), [None; 4]);
        let public = access(None, None, false);
        assert_eq!(refusals(&public, Role::Admin), [REFUSED; 4]);
        assert_eq!(refusals(&public, Role::User), [None; 4]);
        assert!(public.check(Role::Admin, None).unwrap_err().message.contains("loopback"));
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
            let error = Access::default().configure(Some(key), None, true).unwrap_err();
            assert_eq!(error.to_string(), "--api-key must be printable ASCII without spaces");
        }
    }
}
