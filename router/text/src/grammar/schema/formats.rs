//! Gives a regex for each value of `format` that can be enforced.

const DATE: &str = concat!(
    r"(\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)",
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)",
);
const TIME: &str =
    r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)";
const OCTET: &str = r"([1-9]?\d|1\d\d|2[0-4]\d|25[0-5])";
const HEX: &str = "[0-9a-fA-F]";

/// Returns the regex of a format's strings. It follows the RFC that JSON Schema names.
pub fn regex(format: &str) -> Option<String> {
    let whole = match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}[Tt]{TIME}"),
        "duration" => duration(),
        "email" => email(),
        "hostname" => hostname(),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "uri" => uri(),
        "uuid" => format!("{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        _ => return None,
    };
    Some(format!("^({whole})$"))
}

/// Matches an ISO 8601 duration, in which any unit may be left out.
fn duration() -> String {
    let date = r"(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)";
    let seconds = r"(\d+(\.\d+)?S)";
    let time = format!(r"T(\d+H(\d+M)?{seconds}?|\d+M{seconds}?|{seconds})");
    format!(r"P({date}({time})?|{time}|\d+W)")
}

fn email() -> String {
    let atom = r"[\w!#$%&'*+/=?^`{|}~-]+";
    let quoted = r#""([ !#-\[\]-~]|\\[ -~])*""#;
    format!(r"({atom}(\.{atom})*|{quoted})@({}|\[({}|IPv6:{})\])", hostname(), ipv4(), ipv6())
}

fn hostname() -> String {
    let label = "[0-9a-zA-Z]([0-9a-zA-Z-]{0,61}[0-9a-zA-Z])?";
    format!(r"{label}(\.{label})*")
}

fn ipv4() -> String {
    format!(r"{OCTET}(\.{OCTET}){{3}}")
}

/// Matches eight groups. An IPv4 address may be the last two, and `::` stands for one or more.
fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let mut forms = vec![format!("({group}:){{6}}({group}:{group}|{})", ipv4())];
    for before in 0..8_usize {
        let left = vec![&*group; before].join(":");
        let room = 7 - before;
        let mut right = vec![String::new()];
        right.extend(room.checked_sub(1).map(|more| format!("({group}:){{0,{more}}}{group}")));
        right.extend(room.checked_sub(2).map(|more| format!("({group}:){{0,{more}}}{}", ipv4())));
        forms.push(format!("{left}::({})", right.join("|")));
    }
    format!("({})", forms.join("|"))
}

fn uri() -> String {
    let character = |more: &str| format!(r"([\w.~!$&'()*+,;={more}-]|%{HEX}{{2}})");
    let future_address = format!(r"[Vv]{HEX}+\.[\w.~!$&'()*+,;=:-]+");
    let host = format!(r"(\[({}|{future_address})\]|{}*)", ipv6(), character(""));
    let authority = format!(r"({}*@)?{host}(:\d*)?", character(":"));
    let path = format!("{}*", character(":@/"));
    let query = format!("{}*", character(":@/?"));
    let hierarchy = format!("(//{authority}(/{path})?|/?({}{path})?)", character(":@"));
    format!(r"[a-zA-Z][0-9a-zA-Z+.-]*:{hierarchy}(\?{query})?(#{query})?")
}
