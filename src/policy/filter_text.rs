//! Parses and rewrites the SQL text of a row filter, as PostgreSQL renders it. It does no I/O.

/// Functions and keywords that raise no error for any row.
const INFALLIBLE_FUNCTIONS: &[&str] =
    &["lower", "upper", "length", "btrim", "starts_with", "md5", "COALESCE", "ANY", "ALL", "NULLIF"];
const CLOCK_KEYWORDS: &[&str] = &["CURRENT_DATE", "CURRENT_TIME", "CURRENT_TIMESTAMP", "LOCALTIME", "LOCALTIMESTAMP"];
const SESSION_KEYWORDS: &[&str] =
    &["CURRENT_USER", "CURRENT_ROLE", "SESSION_USER", "USER", "CURRENT_CATALOG", "CURRENT_SCHEMA"];
const TEXT_TYPES: &[&str] = &["text", "bpchar", "character"];
const RELATIVE_TIMES: &[&str] = &["now", "today", "tomorrow", "yesterday"];

#[derive(Clone, Debug, Default)]
pub struct RowFilter {
    /// One expression, with bare column names.
    pub text: String,
    pub columns: Vec<String>,
    pub functions: Vec<String>,
    /// The operand and the target type of each cast, as SQL.
    pub casts: Vec<(String, String)>,
    /// Describes an expression in it that a publication does not accept.
    pub unsupported_syntax: Option<&'static str>,
    /// The expression can raise an error for some row.
    pub may_raise_error: bool,
    /// `text` is the source text, which can refer to columns that constant folding removed from `columns`.
    pub is_verbatim: bool,
}

impl RowFilter {
    /// `output` is the server's rendering, in which each column is `alias.column`.
    pub(crate) fn from_explain_output(output: &str, alias: &str) -> Self {
        let tokens = split_tokens(output);
        let mut filter = Self { unsupported_syntax: find_unsupported_syntax(&tokens), ..Self::default() };
        // The offset in `filter.text` of each open parenthesis.
        let (mut rest, mut group_offsets) = (&tokens[..], Vec::new());
        while let [token, remainder @ ..] = rest {
            match rest {
                [table, ".", column, ..] if unquote_identifier(table) == alias => {
                    if !filter.columns.contains(&unquote_identifier(column)) {
                        filter.columns.push(unquote_identifier(column));
                    }
                    filter.text += column;
                    rest = &rest[3..];
                    continue;
                }
                [")", "::", type_name, ..] => filter.may_raise_error |= !TEXT_TYPES.contains(type_name),
                [" ", "+" | "-" | "*" | "/" | "%" | "^", " ", ..] => filter.may_raise_error = true,
                ["(" | " ", name, "(", ..] if name.starts_with(is_word_char) || name.starts_with('"') => {
                    filter.add_function_call(name)
                }
                _ if CLOCK_KEYWORDS.contains(token) => filter.functions.push("now".into()),
                _ => {}
            }
            if *token == "(" {
                group_offsets.push(filter.text.len());
            }
            filter.text += token;
            if *token == ")"
                && let Some(offset) = group_offsets.pop()
                && let ["::", type_tokens @ ..] = remainder
            {
                filter.casts.push((filter.text[offset..].to_owned(), parse_type_name(type_tokens)));
            }
            rest = remainder;
        }
        if let [name, "(", ..] = tokens[..]
            && name != "("
        {
            filter.add_function_call(name);
        }
        filter
    }

    fn add_function_call(&mut self, function: &str) {
        self.may_raise_error |= !INFALLIBLE_FUNCTIONS.contains(&function);
        self.functions.push(unquote_identifier(function));
    }
}

fn find_unsupported_syntax(tokens: &[&str]) -> Option<&'static str> {
    (0..tokens.len()).find_map(|index| match tokens[index..] {
        [")", ".", ..] => Some("a field of a composite value"),
        [before, "[", after, ..] if !matches!(before, "ARRAY" | "[" | " ") && after != "]" => Some("a subscript"),
        ["::", _, ".", ..] => Some("a cast to a user-defined type"),
        [keyword, ..] if keyword == "JSON" || keyword.starts_with("JSON_") => Some("SQL/JSON syntax"),
        [keyword, ..] if SESSION_KEYWORDS.contains(&keyword) => Some("the session's user, database or schema"),
        _ => None,
    })
}

/// The type name at the start of `tokens`, such as `character varying(8)[]`. The server prints it in lowercase, and
/// any keyword after it in uppercase.
fn parse_type_name(tokens: &[&str]) -> String {
    let is_type_word = |token: &str| token.starts_with(|first: char| first == '"' || first.is_ascii_lowercase());
    let mut length = 0;
    loop {
        length += match tokens[length..] {
            [word, ..] if is_type_word(word) => 1,
            [" " | ".", word, ..] if is_type_word(word) => 2,
            ["[", "]", ..] => 2,
            ["(", ref modifiers @ ..] => modifiers.iter().position(|token| *token == ")").map_or(1, |index| index + 2),
            _ => return tokens[..length].concat(),
        };
    }
}

/// Counts the keyword in string literals and comments too, so the result is an upper bound.
pub(crate) fn count_collate_clauses(text: &str) -> usize {
    text.to_ascii_lowercase().matches("collate").count()
}

/// Every session has `search_path = pg_catalog`, so a user-defined collation is always schema-qualified.
pub(crate) fn has_user_defined_collation(text: &str) -> bool {
    let words: Vec<_> = split_tokens(text).into_iter().filter(|token| !token.trim().is_empty()).collect();
    words.array_windows().any(|[keyword, schema, dot]| {
        keyword.eq_ignore_ascii_case("collate")
            && *dot == "."
            && !unquote_identifier(schema).eq_ignore_ascii_case("pg_catalog")
    })
}

/// Whether the source `text` may name a function, an operator or a type outside `pg_catalog`, which requires a schema
/// and a period. A column may be qualified with `table`.
///
/// From a comment, an escape string or a dollar quote on, `split_tokens` may disagree with the server. So any period
/// there counts.
pub(crate) fn may_name_other_schema(text: &str, table: &str) -> bool {
    let tokens = split_tokens(text);
    let is_unsupported = |index: &usize| match tokens[*index..] {
        ["-", "-", ..] | ["/", "*", ..] | ["$", ..] => true,
        [prefix, literal, ..] if literal.starts_with('\'') && prefix.ends_with(['e', 'E']) => true,
        [token, ..] => token.starts_with(|first: char| !first.is_ascii() && !is_word_char(first)),
        [] => false,
    };
    let (parsed, unparsed) = tokens.split_at((0..tokens.len()).find(is_unsupported).unwrap_or(tokens.len()));
    let mut words: Vec<_> = parsed.iter().copied().filter(|token| !token.trim().is_empty()).collect();
    // A comment may separate a function's name from its arguments.
    words.extend([if unparsed.is_empty() { "" } else { "(" }, ""]);
    let is_number = |word: &str| word.starts_with(|first: char| first.is_ascii_digit());
    let is_name = |word: &str| word.starts_with(|first| first == '"' || is_word_char(first));
    unparsed.iter().any(|token| token.contains('.'))
        || words.array_windows().any(|&[qualifier, period, name, next]| {
            let schema =
                if qualifier.starts_with('"') { unquote_identifier(qualifier) } else { qualifier.to_ascii_lowercase() };
            let is_column = qualifier == ")" || (schema == table && is_name(name) && next != "(");
            period == "." && !(is_number(qualifier) || is_number(name) || is_column || schema == "pg_catalog")
        })
}

/// Finds a literal such as `'today'` in `source` that the parser replaced with a fixed time in `rendered`.
pub(crate) fn find_relative_time(source: &str, rendered: &str) -> Option<&'static str> {
    let (source, rendered) = (source.to_ascii_lowercase(), rendered.to_ascii_lowercase());
    let literals = split_tokens(&source).into_iter().filter(|token| token.starts_with('\''));
    let mut words = literals.flat_map(|literal| literal.split(|character| !is_word_char(character)));
    words.find_map(|word| RELATIVE_TIMES.iter().copied().find(|time| *time == word && !rendered.contains(time)))
}

/// `pg_get_expr` prints a cast of a whole array as `(ARRAY[a, b])::text[]`, which parses as a cast of each element.
/// Wrapping the constructor in a CASE, which the planner folds away, makes the text parse to the stored expression.
pub(crate) fn preserve_array_casts(rendered: &str) -> String {
    let tokens = split_tokens(rendered);
    let (mut rewritten, mut open_brackets) = (tokens.clone(), Vec::new());
    for (index, token) in tokens.iter().enumerate() {
        match *token {
            "[" => open_brackets.push(index),
            "]" => {
                if let Some(start) = open_brackets.pop()
                    && tokens[..start].ends_with(&["(", "ARRAY"])
                    && tokens[index..].starts_with(&["]", ")", "::"])
                {
                    (rewritten[start - 1], rewritten[index]) = ("CASE WHEN true THEN ARRAY", "] END");
                }
            }
            _ => {}
        }
    }
    rewritten.concat()
}

fn is_word_char(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Splits `rest` into words, quoted text, `::`, and each other character.
fn split_tokens(mut rest: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = rest.chars().next() {
        let end = match first {
            '\'' | '"' => {
                let mut is_open = false;
                rest.find(|character| {
                    is_open ^= character == first;
                    !is_open && character != first
                })
            }
            ':' => rest.find(|character| character != ':'),
            _ if is_word_char(first) => rest.find(|character| !is_word_char(character)),
            _ => Some(first.len_utf8()),
        };
        let (token, remainder) = rest.split_at(end.unwrap_or(rest.len()));
        tokens.push(token);
        rest = remainder;
    }
    tokens
}

fn unquote_identifier(name: &str) -> String {
    let quoted = name.strip_prefix('"').and_then(|name| name.strip_suffix('"'));
    quoted.map_or(name.into(), |name| name.replace("\"\"", "\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_comment_or_quote_hides_another_schema() {
        for text in [
            "public.f(id)",
            "public . /* comment */ f(id)",
            "public -- comment\n.f(id)",
            "/* ' */ public.f(id) /* ' */",
            r"E'\'' <> public.f(id) OR E'\'' = ''",
            "$$'$$ <> public.f(id) OR $$'$$ = ''",
            "id OPERATOR(public.===) 1",
            "id OPERATOR(item.*) 1",
            "item.f/**/(id)",
            "\"PG_CATALOG\".f(id)",
            "€1.f(id)",
        ] {
            assert!(may_name_other_schema(text, "item"), "{text}");
        }
        for text in [
            "Item.id = 1.5 OR \"item\".id BETWEEN .5 AND 2.",
            "pg_catalog.lower(label) = 'a.b(--)' -- comment",
            "(item).id = 1 OR label = $$it's$$",
        ] {
            assert!(!may_name_other_schema(text, "item"), "{text}");
        }
    }
}
