//! Scans streamed text for a tag, which may be split across chunks.

/// Removes and returns the text of `buffer` that is certain to precede `tag`, and whether the whole
/// tag was found. A whole tag is removed too, while a possible start of one stays in the buffer.
pub fn take_until(buffer: &mut String, tag: &str) -> (String, bool) {
    if let Some((before, after)) = buffer.split_once(tag) {
        let before = before.to_owned();
        *buffer = after.into();
        return (before, true);
    }
    // The longest prefix comes first. The last one is empty, and always matches.
    let mut tag_prefixes = (0..tag.len()).rev().filter_map(|length| tag.get(..length));
    let before = tag_prefixes.find_map(|prefix| buffer.strip_suffix(prefix));
    let length = before.map_or(0, str::len);
    (buffer.drain(..length).collect(), false)
}
