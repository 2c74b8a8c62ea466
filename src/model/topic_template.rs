//! The `topic` setting: a topic name with placeholders. Its text form is the config's, and is also stored.

use std::fmt;
use std::str::FromStr;

/// At most one placeholder is a column, whose value is the tenant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicTemplate(String);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopicPart<'a> {
    Text(&'a str),
    /// The pipeline's name.
    Name,
    Schema,
    Table,
    Column(&'a str),
}

impl TopicTemplate {
    pub fn split_parts(&self) -> impl Iterator<Item = TopicPart<'_>> {
        self.0.split(['{', '}']).enumerate().map(|(index, part)| match part {
            _ if index % 2 == 0 => TopicPart::Text(part),
            "name" => TopicPart::Name,
            "schema" => TopicPart::Schema,
            "table" => TopicPart::Table,
            column => TopicPart::Column(column),
        })
    }

    pub fn get_tenant_column(&self) -> Option<&str> {
        self.split_parts().find_map(|part| if let TopicPart::Column(column) = part { Some(column) } else { None })
    }
}

impl fmt::Display for TopicTemplate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

impl FromStr for TopicTemplate {
    /// Describes the expected text.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let template = Self(text.into());
        let braces: String = text.matches(['{', '}']).collect();
        let has_balanced_braces = braces == "{}".repeat(braces.len() / 2);
        let is_valid_part = |part| match part {
            TopicPart::Text(text) => text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)),
            placeholder => placeholder != TopicPart::Column(""),
        };
        let column_count = template.split_parts().filter(|part| matches!(part, TopicPart::Column(_))).count();
        if text.is_empty() || !has_balanced_braces || !template.split_parts().all(is_valid_part) || column_count > 1 {
            return Err("letters, digits, `.`, `_` and `-`, with {name}, {schema}, {table} and at most one {column}");
        }
        Ok(template)
    }
}
