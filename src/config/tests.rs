//! Parses config texts, and checks the settings or the error.

use std::path::Path;

use super::*;
use crate::error::{ErrorKind, Result};
use crate::model::row::TableName;

fn parse_text(text: &str) -> Result<Config> {
    file::parse_config(Path::new("etc/p.toml"), text, &|name| (name == "SECRET").then(|| "hunter2\"\n${X}".to_owned()))
}

#[test]
fn a_byte_order_mark_and_crlf_are_accepted() {
    let text = "name = 'shop'\n[topics.config]\nsegment.ms = 5\n'a.b' = true\n[tables.Orders]\nreload = 'manual'\n";
    for text in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
        let config = parse_text(&text).unwrap();
        assert_eq!(config.name.as_deref(), Some("shop"));
        assert_eq!(config.topics.config, [("a.b".into(), "true".into()), ("segment.ms".into(), "5".into())].into());
        assert_eq!(config.get_table_config(&TableName::new("public", "orders")).reload, ReloadMode::Manual);
        assert_eq!(config.get_table_config(&TableName::new("public", "other")), &TableConfig::default());
    }
}

#[test]
fn a_table_matches_its_own_section_or_the_longest_pattern() {
    let shop_sections = (0..10_000).map(|number| format!("tables.'shop_{number}.*' = {{}}\n"));
    let other_sections =
        ["*.*", "shop_7.orders", "shop_*.order_lines", "é.a*", "é.*z"].map(|name| format!("tables.'{name}' = {{}}\n"));
    let config = parse_text(&shop_sections.chain(other_sections).collect::<String>()).unwrap();
    let assert_section = |table: &str, section: &str| {
        assert_eq!(
            config.find_section(&TableName::parse_sql_name(table).unwrap()),
            TableName::parse_sql_name(section).as_ref()
        );
    };
    (0..10_000).for_each(|number| assert_section(&format!("shop_{number}.items"), &format!("shop_{number}.*")));
    assert_section("shop_7.orders", "shop_7.orders");
    assert_section("shop_7.order_lines", "shop_*.order_lines");
    assert_section(r#""shop_7.a".b"#, "*.*");
    assert_section("é.a", "é.a*");
    assert_section("é.az", "é.a*");
}

#[test]
fn a_variable_value_is_not_parsed_as_toml() {
    assert_eq!(parse_text("postgres.url = 'a${SECRET}b $${C} $d'").unwrap().postgres.url, "ahunter2\"\n${X}b ${C} $d");
}

#[test]
fn errors_give_the_line_and_the_mend_but_no_value() {
    for (text, expected) in [
        ("\n[kafka]\nbrokres = 'hunter2'", "p.toml:3: kafka.brokres is not a setting. Mend: did you mean `brokers`?"),
        ("[tables.'a.b']\nhide = ['x']", "p.toml:2: tables.\"a.b\".hide is not a setting"),
        ("[tables.public.orders]\nload = false", r#"write [tables."public.orders"]"#),
        ("[tables.orders]\n[tables.'public.orders']", ":2: tables.\"public.orders\" is not valid. Mend: give public"),
        ("[tables.'a.b.c']", "a name as in SQL"),
        ("[tables.t]\nreload = '${SECRET}'", ":2: tables.t.reload is not valid. Mend: give `auto` or `manual`"),
        ("[tables.t]\ntext = 'hunter2'", "give a list"),
        ("postgres = 'postgres://u:hunter2@db'", ":1: postgres is not valid. Mend: give a section"),
        ("[postgres]\nurl = \"hunter2", ":2: not valid TOML"),
        ("[postgres]\nurl = hunter2", ":2: not valid TOML"),
        ("\n\npostgres.url = '${NOPE}'", ":3: the environment variable NOPE is not set"),
        ("postgres.url = '${hunter2'", "is not followed by a variable name"),
        ("[load]\nworkers = 0", ":2: load.workers is not valid. Mend: give a whole number"),
        ("[kafka]\nproperties = { a = ['hunter2'] }", ":2: kafka.properties.a is not valid. Mend: give a string"),
        ("name = 'a.b'", ":1: name is not valid"),
        ("listen = '8432'", "an IP address and a port"),
    ] {
        let error = parse_text(text).err().expect(text);
        assert_eq!(error.kind, ErrorKind::Usage);
        assert!(error.to_string().contains(expected) && !error.to_string().contains("hunter2"), "{text}: {error}");
    }
}

#[test]
fn flags_override_the_file_and_paths_are_relative_to_it() {
    let config_directory = tempfile::tempdir().unwrap();
    let path = config_directory.path().join("p.toml");
    std::fs::write(&path, "name = 'a'\n[kafka]\nbrokers = 'k:1'\nproperty_files = { 'sasl.password' = 'pw' }").unwrap();
    let flags = GlobalFlags {
        config: Some(path),
        name: Some("b".into()),
        brokers: Some(String::new()),
        ..GlobalFlags::default()
    };
    let config = Config::from_flags(&flags).unwrap();
    assert_eq!((config.name.as_deref(), config.kafka.brokers.as_deref()), (Some("b"), Some("k:1")));
    assert_eq!(config.kafka.property_files["sasl.password"], config_directory.path().join("pw"));
    assert!(Config::from_flags(&GlobalFlags { name: Some("no spaces".into()), ..flags }).is_err());
}

#[test]
fn the_examples_in_the_docs_are_valid() {
    let examples: Vec<_> = include_str!("../../docs/configuration.md").split("```toml").skip(1).collect();
    assert!(!examples.is_empty());
    for example in examples {
        let text = example.split("```").next().unwrap();
        assert_eq!(file::parse_config(Path::new("example"), text, &|_| Some("x".into())).err(), None);
    }
}

#[test]
fn the_json_schema_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/schemas/config.json");
    let schema = serde_json::to_string_pretty(&schemars::schema_for!(Config)).unwrap() + "\n";
    if std::env::var_os("UPDATE_SCHEMAS").is_some() {
        std::fs::write(path, &schema).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == schema, "run this test with UPDATE_SCHEMAS=1");
}
