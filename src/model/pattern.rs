//! Regular expressions that must match a whole text, with Java's syntax for look-around and for replacements.

use fancy_regex::{Expr, Regex, RegexBuilder};

/// Enough for a list that names 10,000 tables.
const MAX_COMPILED_BYTES: usize = 256 << 20;

#[derive(Clone, Debug)]
pub struct Pattern<const IGNORES_CASE: bool> {
    text: String,
    regex: Regex,
}

/// Matches the names of schemas, tables and columns.
pub type NamePattern = Pattern<true>;
/// Matches a topic's name or a routing value.
pub type RoutePattern = Pattern<false>;

impl<const IGNORES_CASE: bool> Pattern<IGNORES_CASE> {
    /// None if `text` is not a regular expression.
    pub fn new(text: &str) -> Option<Self> {
        Self::from_alternatives(text, &[normalize_pattern(text)?])
    }

    fn from_alternatives(text: &str, alternatives: &[String]) -> Option<Self> {
        let anchored = format!(r"(?s{})\A(?:{})\z", if IGNORES_CASE { "i" } else { "" }, alternatives.join("|"));
        let regex = RegexBuilder::new(&anchored).delegate_size_limit(MAX_COMPILED_BYTES).build().ok()?;
        Some(Self { text: text.into(), regex })
    }

    /// False if matching exceeds the backtracking limit.
    pub fn is_match(&self, text: &str) -> bool {
        self.regex.is_match(text).unwrap_or(false)
    }

    /// Returns `replacement` with the groups of the match, or None if `text` does not match.
    pub fn replace_match(&self, text: &str, replacement: &str) -> Option<String> {
        let captures = self.regex.captures(text).ok()??;
        self.expand_replacement(replacement, |index| captures.get(index).map_or("", |group| group.as_str()).into())
    }

    /// Whether each `$` of `replacement` refers to a group of this pattern.
    pub fn can_expand(&self, replacement: &str) -> bool {
        self.expand_replacement(replacement, |_| String::new()).is_some()
    }

    /// As in Java, `$12` is group 1 followed by `2` unless the pattern has 12 groups, and `\` quotes a character.
    pub fn expand_replacement(&self, replacement: &str, get_group: impl Fn(usize) -> String) -> Option<String> {
        let (mut expanded, mut characters) = (String::new(), replacement.chars().peekable());
        while let Some(character) = characters.next() {
            match character {
                '\\' => expanded.push(characters.next()?),
                '$' if characters.next_if_eq(&'{').is_some() => {
                    let name = String::from_iter(characters.by_ref().take_while(|&character| character != '}'));
                    expanded += &get_group(self.regex.capture_names().position(|group| group == Some(&name))?);
                }
                '$' => {
                    let mut group_index = None;
                    while let Some(digit) = characters.peek().and_then(|character| character.to_digit(10))
                        && let index = group_index.unwrap_or(0) * 10 + digit as usize
                        && index < self.regex.captures_len()
                    {
                        group_index = Some(index);
                        characters.next();
                    }
                    expanded += &get_group(group_index?);
                }
                _ => expanded.push(character),
            }
        }
        Some(expanded)
    }
}

/// Replaces Java's `\Q...\E`. None unless the result is valid by itself, so that it cannot escape its anchors.
fn normalize_pattern(text: &str) -> Option<String> {
    let (mut normalized, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once(r"\Q") {
        let quoted;
        (quoted, rest) = after.split_once(r"\E").unwrap_or((after, ""));
        normalized.extend([before, &fancy_regex::escape(quoted)]);
    }
    normalized += rest;
    Expr::parse_tree(&normalized).is_ok().then_some(normalized)
}

impl<const IGNORES_CASE: bool> PartialEq for Pattern<IGNORES_CASE> {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

/// Matches a name if one of its patterns does.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PatternList {
    texts: Vec<String>,
    /// The patterns without a group are one alternation, so the time of a match does not grow with their number.
    compiled: Vec<NamePattern>,
}

impl PatternList {
    /// None if one of `texts` is not a regular expression.
    pub fn new(texts: Vec<String>) -> Option<Self> {
        let normalized = texts.iter().map(|text| normalize_pattern(text)).collect::<Option<Vec<_>>>()?;
        let (with_groups, without_groups): (Vec<_>, Vec<_>) =
            normalized.into_iter().partition(|text| text.contains('('));
        let alternations = with_groups.chunks(1).chain(Some(&without_groups[..]).filter(|texts| !texts.is_empty()));
        let compiled = alternations.map(|texts| Pattern::from_alternatives("", texts)).collect::<Option<_>>()?;
        Some(Self { texts, compiled })
    }

    pub fn get_texts(&self) -> &[String] {
        &self.texts
    }

    pub fn is_empty(&self) -> bool {
        self.texts.is_empty()
    }

    /// For a list that allows names: false if matching exceeds the backtracking limit.
    pub fn is_match(&self, name: &str) -> bool {
        self.compiled.iter().any(|pattern| pattern.is_match(name))
    }

    /// For a list that protects names: true if matching exceeds the backtracking limit.
    pub fn may_match(&self, name: &str) -> bool {
        self.compiled.iter().any(|pattern| pattern.regex.is_match(name).unwrap_or(true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_matches_whole_names_in_any_case() {
        let list = PatternList::new([r"public\.a|public\.b", r"(?!public).*\.c", r"\Qx.y\E"].map(Into::into).into());
        let list = list.unwrap();
        assert!(["PUBLIC.A", "public.b", "sales.c", "x.y", "line\nbreak.c"].iter().all(|name| list.is_match(name)));
        assert!(!["public.ab", "xpublic.b", "public.c", "x_y", "public.a\n"].iter().any(|name| list.may_match(name)));
        assert!(PatternList::new(vec!["a)|(b".into()]).is_none());
    }

    #[test]
    fn a_replacement_has_java_group_references() {
        let pattern = RoutePattern::new(r"(?<prefix>\w+)\.public\.(.*)").unwrap();
        assert_eq!(pattern.replace_match("shop.public.item", r"${prefix}_$2_v$12\$").unwrap(), "shop_item_vshop2$");
        assert_eq!(pattern.replace_match("shop.PUBLIC.item", "$1"), None);
        assert!(!["$3", "${other}", "$", "$x", "\\"].iter().any(|replacement| pattern.can_expand(replacement)));
    }
}
