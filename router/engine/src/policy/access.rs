//! Checks a request's key against the role that its route needs.

use super::Tenants;
use super::key::Key;
use super::tenants::{Grant, Scope};
use lorabay_types::{Caller, Error, ErrorKind, Result, Tenant, TenantId};
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// Needs no key.
    Anyone,
    /// May generate, and read the server's state.
    User,
    /// May also change named adapters, and pause. A tenant's `manage` key has this role for the
    /// tenant's own resources.
    Admin,
}

/// What a request says about who sends it.
#[derive(Default)]
pub struct Credentials {
    pub key: Option<String>,
    /// The name in `X-Lorabay-Tenant`.
    pub tenant: Option<String>,
    /// This is set if the sender is a web page that may not call a server without a key.
    pub web_page_error: Option<Error>,
}

/// Identifies whose key a request has.
enum KeyHolder {
    /// The request has no key, or an unknown one.
    Anonymous,
    /// The request has an API key, and the server also has an admin key.
    User,
    Admin,
    Tenant(Grant),
}

/// The settings that decide what a request without a key may do.
#[derive(Default)]
struct AnonymousAccess {
    /// Whether the server listens on loopback.
    is_loopback: bool,
    /// The origins of `--cors-allow-origin`, where `*` stands for any.
    allowed_origins: Vec<String>,
    /// `--public-metrics`.
    public_metrics: bool,
}

#[derive(Default)]
pub struct AccessControl {
    api_keys: Vec<Key>,
    admin_keys: Vec<Key>,
    pub tenants: Tenants,
    anonymous: AnonymousAccess,
}

impl AccessControl {
    pub fn new(
        api_keys: &[String],
        admin_keys: &[String],
        tenants: Option<PathBuf>,
        is_loopback: bool,
        allowed_origins: Vec<String>,
        public_metrics: bool,
    ) -> anyhow::Result<Self> {
        let keys = |flag, texts: &[String]| -> anyhow::Result<Vec<_>> {
            texts.iter().map(|text| Key::new(flag, text)).collect()
        };
        let api_keys = keys("--api-key", api_keys)?;
        let admin_keys = keys("--admin-key", admin_keys)?;
        let tenants = Tenants::open(tenants, [&*api_keys, &*admin_keys].concat())?;
        let anonymous = AnonymousAccess { is_loopback, allowed_origins, public_metrics };
        Ok(Self { api_keys, admin_keys, tenants, anonymous })
    }

    /// Returns the origins of the web pages that may call a server without a key.
    pub fn allowed_origins(&self) -> &[String] {
        &self.anonymous.allowed_origins
    }

    pub fn is_key(&self, text: &str) -> bool {
        !matches!(self.holder_of(Some(text)), KeyHolder::Anonymous)
    }

    /// Decides whether a request may use a route that needs `role`, and as whom.
    pub fn check(&self, role: Role, credentials: &Credentials) -> Result<Caller> {
        let holder = self.holder_of(credentials.key.as_deref());
        if matches!(holder, KeyHolder::Anonymous) {
            self.check_web_page(credentials.web_page_error.as_ref())?;
        }
        self.check_role(role, &holder)?;
        match &credentials.tenant {
            Some(name) => self.impersonate(name, &holder),
            None => Ok(self.caller(role, holder)),
        }
    }

    fn holder_of(&self, key: Option<&str>) -> KeyHolder {
        let Some(key) = key.map(Key::hash) else { return KeyHolder::Anonymous };
        if let Some(grant) = self.tenants.find_by_key(&key) {
            KeyHolder::Tenant(grant)
        } else if self.admin_keys.contains(&key) {
            KeyHolder::Admin
        } else if !self.api_keys.contains(&key) {
            KeyHolder::Anonymous
        } else if self.admin_keys.is_empty() {
            KeyHolder::Admin
        } else {
            KeyHolder::User
        }
    }

    /// Whether a request without a key may generate.
    fn is_open(&self) -> bool {
        self.api_keys.is_empty() && !self.tenants.is_enabled()
    }

    /// Rejects a cross-origin request if the server has no key and listens on loopback, since any
    /// page in a local browser could otherwise call it.
    fn check_web_page(&self, web_page_error: Option<&Error>) -> Result<()> {
        match web_page_error {
            Some(error) if self.is_open() && self.anonymous.is_loopback => Err(error.clone()),
            _ => Ok(()),
        }
    }

    fn check_role(&self, role: Role, holder: &KeyHolder) -> Result<()> {
        let forbid = |reason| Err(ErrorKind::Forbidden.error(reason));
        match (role, holder) {
            (Role::Admin, KeyHolder::Tenant(Grant { scope: Scope::Inference, .. })) => forbid(
                "this key's scope is `inference`, but managing adapters and pausing need `manage`",
            ),
            (Role::Anyone, _) | (_, KeyHolder::Admin | KeyHolder::Tenant(_)) => Ok(()),
            (Role::User, KeyHolder::User) => Ok(()),
            (Role::Admin, KeyHolder::User) => {
                forbid("changing adapters and pausing need the server's --admin-key")
            }
            (Role::Admin, _) if !self.admin_keys.is_empty() => {
                Err(self.missing_key_error("--admin-key"))
            }
            _ if !self.is_open() => Err(self.missing_key_error("--api-key")),
            (Role::Admin, _) if !self.anonymous.is_loopback => forbid(
                "without --admin-key or --api-key, changing adapters and pausing work only while the server listens on loopback",
            ),
            _ => Ok(()),
        }
    }

    fn missing_key_error(&self, flag: &str) -> Error {
        let has_tenants = self.tenants.is_enabled();
        let whose = if has_tenants { "a tenant's key or the server's" } else { "the server's" };
        ErrorKind::Unauthorized.error(format!("send {whose} {flag} as `Authorization: Bearer KEY`"))
    }

    /// Applies `X-Lorabay-Tenant`. Only the admin learns whether a tenant exists.
    fn impersonate(&self, name: &str, holder: &KeyHolder) -> Result<Caller> {
        let tenant = match holder {
            KeyHolder::Admin => self.tenants.find_by_name(name).ok_or_else(|| {
                ErrorKind::InvalidRequest
                    .error(format!("X-Lorabay-Tenant: there is no tenant {name:?}"))
            })?,
            KeyHolder::Tenant(Grant { tenant, .. }) if tenant.id.0 == Some(name) => tenant.clone(),
            _ => return Err(ErrorKind::Forbidden.error("X-Lorabay-Tenant needs the admin's key")),
        };
        Ok(Caller { tenant, has_full_view: false })
    }

    /// Decides which tenant an authorized request acts as, and whose adapters it may see.
    fn caller(&self, role: Role, holder: KeyHolder) -> Caller {
        let has_tenants = self.tenants.is_enabled();
        let has_admin_keys = !self.admin_keys.is_empty();
        let has_keys = has_admin_keys || !self.is_open();
        let is_scrape = matches!(role, Role::Anyone);
        let (id, has_full_view) = match holder {
            KeyHolder::Tenant(Grant { tenant, .. }) => {
                return Caller { tenant, has_full_view: false };
            }
            // If there is only an API key, several callers may share it, and must not see each
            // other's private Hub adapters.
            KeyHolder::Admin => (TenantId::OPERATOR, has_admin_keys || has_tenants),
            KeyHolder::Anonymous if has_tenants => (TenantId::NOBODY, false),
            KeyHolder::Anonymous if is_scrape && has_keys && !self.anonymous.public_metrics => {
                (TenantId::NOBODY, false)
            }
            KeyHolder::Anonymous | KeyHolder::User => (TenantId::OPERATOR, false),
        };
        Caller { tenant: Arc::new(Tenant { id, ..Tenant::default() }), has_full_view }
    }

    /// Whether `/metrics` names adapters to this caller, or has only totals.
    pub fn shows_adapters_in_metrics(&self, caller: &Caller) -> bool {
        self.anonymous.public_metrics || caller.tenant.id != TenantId::NOBODY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(api_key: Option<&str>, admin_key: Option<&str>, is_loopback: bool) -> AccessControl {
        let [api_keys, admin_keys] =
            [api_key, admin_key].map(|key| Vec::from_iter(key.map(Into::into)));
        AccessControl::new(&api_keys, &admin_keys, None, is_loopback, Vec::new(), false).unwrap()
    }

    fn with_key(key: Option<&str>) -> Credentials {
        Credentials { key: key.map(Into::into), ..Credentials::default() }
    }

    /// Returns the errors for no key, a wrong key, the API key and the admin key, in that order.
    fn refusals(access: &AccessControl, role: Role) -> [Option<ErrorKind>; 4] {
        [None, Some("ap"), Some("api"), Some("admin")]
            .map(|bearer| access.check(role, &with_key(bearer)).err().map(|error| error.kind))
    }

    const NO_KEY: Option<ErrorKind> = Some(ErrorKind::Unauthorized);
    const REFUSED: Option<ErrorKind> = Some(ErrorKind::Forbidden);

    #[test]
    fn without_keys_only_a_server_on_loopback_loads_and_unloads() {
        assert_eq!(refusals(&access(None, None, true), Role::Admin), [None; 4]);
        let public = access(None, None, false);
        assert_eq!(refusals(&public, Role::Admin), [REFUSED; 4]);
        assert_eq!(refusals(&public, Role::User), [None; 4]);
        assert!(
            public.check(Role::Admin, &with_key(None)).err().unwrap().message.contains("loopback")
        );
    }

    #[test]
    fn a_foreign_page_is_refused_where_only_loopback_guards_the_server() {
        let refusal = |access: AccessControl, key| {
            let web_page_error = Some(ErrorKind::Forbidden.error("a foreign page"));
            let credentials = Credentials { web_page_error, ..with_key(key) };
            access.check(Role::User, &credentials).err().map(|error| error.kind)
        };
        assert_eq!(refusal(access(None, None, true), None), REFUSED);
        assert_eq!(refusal(access(None, None, true), Some("made-up")), REFUSED);
        assert_eq!(refusal(access(None, Some("admin"), true), None), REFUSED);
        assert_eq!(refusal(access(None, Some("admin"), true), Some("admin")), None);
        assert_eq!(refusal(access(Some("api"), None, true), None), NO_KEY);
        assert_eq!(refusal(access(Some("api"), None, true), Some("api")), None);
        assert_eq!(refusal(access(None, None, false), None), None);
    }

    #[test]
    fn any_key_on_the_server_hides_adapters_from_a_scrape_without_one() {
        let shows = |access: AccessControl, key| {
            access.shows_adapters_in_metrics(&access.check(Role::Anyone, &with_key(key)).unwrap())
        };
        assert!(shows(access(None, None, false), None));
        for key in [None, Some("wrong")] {
            assert!(!shows(access(Some("api"), None, true), key));
            assert!(!shows(access(None, Some("admin"), true), key));
        }
        assert!(shows(access(Some("api"), Some("admin"), true), Some("api")));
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
            let error = AccessControl::new(&[key.into()], &[], None, true, Vec::new(), false)
                .err()
                .unwrap();
            assert_eq!(error.to_string(), "--api-key must be printable ASCII without spaces");
        }
    }
}
