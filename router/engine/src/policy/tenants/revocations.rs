//! Works out whose access an invalid tenants file takes away.
//!
//! Ignoring the file would let in a tenant that the operator has just removed, and refusing everyone
//! would turn a typo into an outage. So a key stays valid for as long as the text still mentions it
//! and its tenant, outside comments. That needs no valid JSON.

use super::{Entries, Scope};
use crate::policy::key::Key;
use regex::Regex;
use std::collections::HashSet;
use std::sync::LazyLock;

/// Matches a comment, a string, a brace or a bare word. A string ends with its line, so that a
/// missing quote affects no other.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let comment = r"(?<comment>//.*|#.*|/\*(?s:.*?)(?:\*/|\z))";
    Regex::new(&format!(r#"{comment}|"(?:[^"\\\n]|\\.)*"|[{{}}]|[^\s",:{{}}\[\]]+"#))
        .expect("the pattern is valid")
});

/// Returns the part of `last_valid` that the file's text still has. It never grants anything new.
pub(super) fn apply(last_valid: &Entries, file: &[u8]) -> Entries {
    // Without its zero bytes, a file that was saved as UTF-16 has its keys in ASCII.
    let text = String::from_utf8_lossy(file).replace('\0', "");
    let objects = words_by_object(&text);
    let all_words: HashSet<&str> = objects.iter().flatten().map(String::as_str).collect();
    let mut remaining = Entries { by_id: last_valid.by_id.clone(), ..Entries::default() };
    remaining.by_id.retain(|id, _| id.0.is_some_and(|name| all_words.contains(name.trim())));

    for words in &objects {
        let is_restricted =
            words.contains("inference") || (words.contains("scope") && !words.contains("manage"));
        let digests = words.iter().flat_map(|word| {
            // A word may be a `key`, or a `key_sha256`.
            [Key::hash(word).digest().to_owned(), word.to_lowercase()]
        });
        for digest in digests {
            let Some(grant) = last_valid.by_key.get(&digest) else { continue };
            if remaining.by_id.contains_key(&grant.tenant.id) {
                let grant = remaining.by_key.entry(digest).or_insert_with(|| grant.clone());
                if is_restricted {
                    grant.scope = Scope::Inference;
                }
            }
        }
    }
    remaining
}

/// Splits the text at its braces, and returns the strings and words of each part.
fn words_by_object(text: &str) -> Vec<HashSet<String>> {
    let is_separator = |c: char| c.is_whitespace() || "\"'“”,:[]".contains(c);
    let mut objects = Vec::new();
    let mut words = HashSet::new();
    for token in TOKEN.captures_iter(text).filter(|token| token.name("comment").is_none()) {
        if let Ok(string) = serde_json::from_str::<String>(&token[0]) {
            words.insert(string.trim().into());
        }
        // After a missing quote, what looks like a string may be anything.
        for (index, part) in token[0].split(['{', '}']).enumerate() {
            if index > 0 {
                objects.push(std::mem::take(&mut words));
            }
            words.extend(part.split(is_separator).map(String::from));
        }
    }
    objects.push(words);
    objects
}

#[cfg(test)]
mod tests {
    use super::super::parse::parse_file;
    use super::*;

    const ACME: &str = r#"{"name": "acme", "keys": [{"key": "old//+="}, {"key": "new"}]}"#;
    /// Its key is "abc".
    const BETA: &str = r#"{"name": "beta", "key_sha256": "BA7816BF8F01CFEA414140DE5DAE2223B00361A396177A9CB410FF61F20015AD"}"#;
    const MANAGE: Option<Scope> = Some(Scope::Manage);

    /// Returns the scopes of acme's two keys and of beta's, after an edit to `file`.
    fn scopes_after(file: impl AsRef<[u8]>) -> [Option<Scope>; 3] {
        assert!(parse_file(file.as_ref(), &[]).is_err());
        let last_valid = parse_file(format!("[{ACME}, {BETA}]").as_bytes(), &[]).unwrap();
        let entries = apply(&last_valid, file.as_ref());
        ["old//+=", "new", "abc"]
            .map(|key| Some(entries.by_key.get(Key::hash(key).digest())?.scope))
    }

    #[test]
    fn no_missing_punctuation_locks_anyone_out() {
        for separator in [" ", "\r\n"] {
            let file = format!("[{ACME},{separator}{BETA}]");
            for (index, _) in file.match_indices(['"', ',', ':', '[', ']', '{', '}']) {
                let typo = format!("{}{}", &file[..index], &file[index + 1..]);
                assert_eq!(scopes_after(&typo), [MANAGE; 3], "{typo}");
            }
            assert_eq!(scopes_after(file.replace('"', "'")), [MANAGE; 3]);
            let utf16 = Vec::from_iter(file.encode_utf16().flat_map(u16::to_le_bytes));
            assert_eq!(scopes_after(utf16), [MANAGE; 3]);
        }
    }

    #[test]
    fn a_tenant_that_is_deleted_or_commented_out_loses_its_access() {
        let renamed = BETA.replace("beta", "gamma");
        for file in [
            format!("[{ACME},]"),
            format!("[{ACME}, {{\"name\": \"beta\"}}]"),
            format!("[{ACME}, {renamed},]"),
            format!("[{ACME}\n// {BETA}\n]"),
            format!("[# {BETA},\n{ACME}]"),
            format!("[/*\n{BETA},\n*/ {ACME}]"),
        ] {
            assert_eq!(scopes_after(&file), [MANAGE, MANAGE, None], "{file}");
        }
    }

    #[test]
    fn a_single_key_is_revoked_or_restricted() {
        let edited = |old, new| format!("[{}, {BETA},]", ACME.replace(old, new));
        assert_eq!(scopes_after(edited(r#"{"key": "old//+="}, "#, "")), [None, MANAGE, MANAGE]);
        for restricted in [r#""new", "scope": "inferense""#, r#""new", "scop": "inference""#] {
            let expected = [MANAGE, Some(Scope::Inference), MANAGE];
            assert_eq!(scopes_after(edited(r#""new""#, restricted)), expected);
        }
    }
}
