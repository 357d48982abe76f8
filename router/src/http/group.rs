//! Groups routes with the rules that they share: who may call them, how their errors look, and
//! which undeclared fields they refuse.

use super::admin::docs;
use super::errors::ErrorFormat;
use super::fields::RouteKind;
use super::middleware::query::{self, Operations};
use super::middleware::{access, panic};
use axum::Router;
use axum::extract::{Request, State};
use axum::http::Method;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::MethodRouter;
use lorabay_engine::{Engine, Role};
use lorabay_types::{Error, ErrorKind, Result};
use std::sync::Arc;
use utoipa::openapi::OpenApi;
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};

/// The rules that apply to a request before it reaches its handler.
#[derive(Clone, Copy)]
pub struct RouteRules {
    role: Role,
    pub error_format: ErrorFormat,
    pub kind: RouteKind,
}

impl RouteRules {
    /// Returns the role that a request needs. Only GET and HEAD can be open to anyone.
    pub fn required_role(&self, method: &Method) -> Role {
        let is_read = [Method::GET, Method::HEAD].contains(method);
        match self.role {
            Role::Anyone if !is_read => Role::User,
            role => role,
        }
    }
}

/// Routes that share their rules.
pub struct RouteGroup {
    rules: RouteRules,
    router: OpenApiRouter<Arc<Engine>>,
    prefixes: &'static [&'static str],
}

impl RouteGroup {
    /// Creates a group that needs the API key and refuses every undeclared field, so that a new
    /// route is never open or lenient by mistake.
    pub fn new(error_format: ErrorFormat) -> Self {
        let rules = RouteRules { role: Role::User, error_format, kind: RouteKind::Lorabay };
        Self { rules, router: OpenApiRouter::default(), prefixes: &[] }
    }

    pub fn role(mut self, role: Role) -> Self {
        self.rules.role = role;
        self
    }

    pub fn kind(mut self, kind: RouteKind) -> Self {
        self.rules.kind = kind;
        self
    }

    /// Gives the group's role and error format to unknown paths that begin with these prefixes.
    /// The longest prefix of any group decides.
    pub fn prefixes(mut self, prefixes: &'static [&'static str]) -> Self {
        self.prefixes = prefixes;
        self
    }

    /// Adds the handlers of one path, from `routes!`, and describes them in the OpenAPI document.
    pub fn route(mut self, handlers: UtoipaMethodRouter<Arc<Engine>>) -> Self {
        self.router = self.router.routes(handlers);
        self
    }

    /// Adds a route whose last parameter may contain slashes, which an OpenAPI path cannot express.
    pub fn wildcard_route(mut self, path: &str, handlers: UtoipaMethodRouter<Arc<Engine>>) -> Self {
        let (_, documented_paths, handlers) = handlers;
        self.router.get_openapi_mut().paths.merge(documented_paths);
        self.undocumented_route(path, handlers)
    }

    pub fn undocumented_route(mut self, path: &str, handlers: MethodRouter<Arc<Engine>>) -> Self {
        self.router = self.router.route(path, handlers);
        self
    }

    pub fn undocumented_routes(mut self, router: Router<Arc<Engine>>) -> Self {
        self.router = self.router.merge(router.into());
        self
    }
}

/// Combines route groups into one router and one OpenAPI document.
pub struct RouterBuilder {
    engine: Arc<Engine>,
    router: Router<Arc<Engine>>,
    document: OpenApi,
    rules_by_prefix: Vec<(&'static str, RouteRules)>,
}

impl RouterBuilder {
    pub fn new(engine: Arc<Engine>, document: OpenApi) -> Self {
        Self { engine, router: Router::new(), document, rules_by_prefix: Vec::new() }
    }

    pub fn add(&mut self, groups: impl IntoIterator<Item = RouteGroup>) {
        for RouteGroup { rules, router, prefixes } in groups {
            let (router, mut document) = router.split_for_parts();
            docs::describe_rules(&mut document, rules, &self.engine.config().access);
            let operations = Operations::from_document(&document);
            let guard = Arc::new(Guard { engine: self.engine.clone(), rules, operations });
            let router = router.route_layer(from_fn_with_state(guard, guard_route));
            self.router = std::mem::take(&mut self.router).merge(router);
            self.document.merge(document);
            self.rules_by_prefix.extend(prefixes.iter().map(|prefix| (*prefix, rules)));
        }
    }

    /// Returns the OpenAPI document of the groups that have been added.
    pub fn document(&self) -> OpenApi {
        self.document.clone()
    }

    pub fn build(self) -> Router<Arc<Engine>> {
        let rules_by_prefix: Arc<[_]> = self.rules_by_prefix.into();
        self.router.fallback(async move |State(engine): State<Arc<Engine>>, request: Request| {
            route_not_found(&engine, &rules_by_prefix, request)
        })
    }
}

/// Applies a group's rules to its requests.
struct Guard {
    engine: Arc<Engine>,
    rules: RouteRules,
    operations: Operations,
}

impl Guard {
    /// Checks the key before anything reads the body. Handlers then find the `Caller` and the
    /// `RouteKind` among the request's extensions.
    async fn check(&self, request: &mut Request) -> Result<()> {
        let config = self.engine.config();
        let role = self.rules.required_role(request.method());
        access::authorize(&config.access, role, request)?;
        request.extensions_mut().insert(self.rules.kind);
        query::check(config, self.rules.kind, &self.operations, request).await
    }
}

async fn guard_route(
    State(guard): State<Arc<Guard>>,
    mut request: Request,
    next: Next,
) -> Response {
    let handle = async {
        guard.check(&mut request).await?;
        Ok(next.run(request).await)
    };
    let result = panic::catch(handle).await.flatten();
    result.unwrap_or_else(|error: Error| guard.rules.error_format.respond(error))
}

/// Answers 404, but only to a caller whose key would be accepted if the route existed.
fn route_not_found(
    engine: &Engine,
    rules_by_prefix: &[(&str, RouteRules)],
    mut request: Request,
) -> Response {
    let path = request.uri().path();
    let matches = rules_by_prefix.iter().filter(|(prefix, _)| path.starts_with(prefix));
    let rules = match matches.max_by_key(|(prefix, _)| prefix.len()) {
        Some((_, rules)) => *rules,
        None => RouteGroup::new(ErrorFormat::Lorax).rules,
    };
    let role = rules.required_role(request.method());
    let error = match access::authorize(&engine.config().access, role, &mut request) {
        Ok(()) => ErrorKind::RouteNotFound.error("there is no such route; see /docs"),
        Err(refusal) => refusal,
    };
    rules.error_format.respond(error)
}
