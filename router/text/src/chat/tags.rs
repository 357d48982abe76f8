//! Finds a tag in text that arrives in pieces.

/// Takes from `held` what is surely before `tag`. If the tag is whole, that goes too, and the
/// second result is true.
pub fn take_until(held: &mut String, tag: &str) -> (String, bool) {
    if let Some((before, after)) = held.split_once(tag) {
        let before = before.to_owned();
        *held = after.into();
        return (before, true);
    }
    let mut starts = (0..tag.len()).rev().filter_map(|length| tag.get(..length));
    let length = starts.find_map(|start| held.strip_suffix(start)).map_or(0, str::len);
    (held.drain(..length).collect(), false)
}
