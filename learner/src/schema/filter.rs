//! Which tables a replica keeps: patterns such as `shop.*,crm.orders`.

use wildmatch::WildMatch;

/// TiDB's own databases. `mysql` holds password hashes, so no wildcard reaches them.
const SYSTEM_DATABASES: [&str; 6] =
    ["information_schema", "metrics_schema", "mysql", "performance_schema", "sys", "workload_schema"];

/// A list of `database.table` patterns, where `*` and `?` are wildcards and case is ignored.
#[derive(Clone, Debug, Default)]
pub struct TableFilter {
    patterns: Vec<(String, WildMatch, WildMatch)>,
}

impl std::str::FromStr for TableFilter {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let parse = |pattern: &str| match pattern.trim().to_lowercase().split_once('.') {
            Some((database, table)) if !database.is_empty() && !table.is_empty() => {
                Ok((database.to_owned(), WildMatch::new(database), WildMatch::new(table)))
            }
            _ => Err(format!("`{pattern}` is not of the form database.table, such as shop.orders or shop.*")),
        };
        Ok(Self { patterns: list.split(',').map(parse).collect::<Result<_, _>>()? })
    }
}

impl TableFilter {
    pub(crate) fn matches(&self, database: &str, table: &str) -> bool {
        let (database, table) = (database.to_lowercase(), table.to_lowercase());
        let is_system = SYSTEM_DATABASES.contains(&database.as_str());
        self.patterns.iter().any(|(written, databases, tables)| {
            (if is_system { *written == database } else { databases.matches(&database) })
                && tables.matches(&table)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_in_any_case_and_system_databases_only_by_name() {
        let filter: TableFilter = "Shop.*, crm.order?,*.user, sys.x".parse().unwrap();
        let cases = [
            ("SHOP", "Items", true),
            ("crm", "orders", true),
            ("crm", "order_lines", false),
            ("app", "user", true),
            ("mysql", "user", false),
            ("sys", "x", true),
        ];
        for (database, table, expected) in cases {
            assert_eq!(filter.matches(database, table), expected, "{database}.{table}");
        }
    }

    #[test]
    fn a_pattern_needs_both_parts() {
        for list in ["", "shop", "shop.", ".t", "a.b,,c.d"] {
            assert!(list.parse::<TableFilter>().is_err(), "{list}");
        }
    }
}
