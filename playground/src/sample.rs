//! A small shop to try queries on, and the orders that keep coming in.
//!
//! Each sale adds an order and raises its product's `sold` in one transaction, so in any snapshot
//! `sum(products.sold)` equals `sum(orders.quantity)`.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tideline_query::Session;
use tokio_util::sync::CancellationToken;

use crate::{DEFAULT_DATABASE, Playground, Result};

const TABLES: [&str; 3] = [
    "CREATE TABLE customers (id BIGINT PRIMARY KEY, name VARCHAR(40) NOT NULL, country VARCHAR(20) NOT NULL)",
    "CREATE TABLE products (id BIGINT PRIMARY KEY, name VARCHAR(40) NOT NULL, category VARCHAR(20) NOT NULL,
        price DECIMAL(8,2) NOT NULL, sold BIGINT NOT NULL)",
    "CREATE TABLE orders (id BIGINT PRIMARY KEY AUTO_INCREMENT, customer_id BIGINT NOT NULL,
        product_id BIGINT NOT NULL, quantity INT NOT NULL, amount DECIMAL(10,2) NOT NULL,
        status VARCHAR(10) NOT NULL, ordered_at DATETIME(3) NOT NULL)",
];
const INSERT_ORDERS: &str =
    "INSERT INTO orders (customer_id, product_id, quantity, amount, status, ordered_at) VALUES";

const FIRST_NAMES: [&str; 8] = ["Ada", "Bo", "Chidi", "Dara", "Emil", "Fatima", "Goro", "Hana"];
const LAST_NAMES: [&str; 7] = ["Ito", "Jensen", "Khan", "Lopez", "Meyer", "Novak", "Okafor"];
const COUNTRIES: [&str; 6] = ["Brazil", "Canada", "Germany", "India", "Japan", "Kenya"];
const COLOURS: [&str; 5] = ["Blue", "Green", "Grey", "Red", "Yellow"];
/// A name, a category and a price.
const GOODS: [(&str, &str, usize); 8] = [
    ("anchor", "Boating", 85),
    ("paddle", "Boating", 40),
    ("kayak", "Boating", 450),
    ("wetsuit", "Clothing", 120),
    ("sun hat", "Clothing", 18),
    ("towel", "Beach", 15),
    ("parasol", "Beach", 35),
    ("bucket", "Beach", 4),
];

const CUSTOMERS: usize = 500;
const PRODUCTS: usize = COLOURS.len() * GOODS.len();
const PAST_ORDERS: usize = 5_000;
const PAST_SECONDS: u64 = 30 * 24 * 3600;
const SALE_INTERVAL: Duration = Duration::from_millis(100);
/// An order ships once this many more have come in.
const SHIPPING_BACKLOG: usize = 50;

struct Sale {
    customer: usize,
    product: usize,
    quantity: usize,
}

impl Sale {
    fn random(rng: &mut StdRng) -> Self {
        let (customer, product) = (rng.random_range(1..=CUSTOMERS), rng.random_range(1..=PRODUCTS));
        Self { customer, product, quantity: rng.random_range(1..=4) }
    }

    fn row(&self, status: &str, seconds_ago: u64) -> String {
        let Self { customer, product, quantity } = self;
        let amount = quantity * GOODS[product % GOODS.len()].2;
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
        let time = arrow::temporal_conversions::timestamp_ms_to_datetime(now - seconds_ago as i64 * 1000);
        format!("({customer}, {product}, {quantity}, {amount}, '{status}', '{}')", time.unwrap_or_default())
    }
}

impl Playground {
    /// Creates `customers`, `products` and `orders` in [`DEFAULT_DATABASE`], with a month of sales.
    pub async fn load_sample(&self) -> Result<()> {
        let mut rng = StdRng::seed_from_u64(0);
        let sales: Vec<_> = (0..PAST_ORDERS).map(|_| Sale::random(&mut rng)).collect();
        let customer = |id: usize| {
            let (first, last) = (FIRST_NAMES[id % FIRST_NAMES.len()], LAST_NAMES[id % LAST_NAMES.len()]);
            format!("({id}, '{first} {last}', '{}')", COUNTRIES[rng.random_range(0..COUNTRIES.len())])
        };
        let product = |id: usize| {
            let (colour, (name, category, price)) = (COLOURS[id % COLOURS.len()], GOODS[id % GOODS.len()]);
            let sold: usize = sales.iter().filter(|sale| sale.product == id).map(|sale| sale.quantity).sum();
            format!("({id}, '{colour} {name}', '{category}', {price}, {sold})")
        };
        let order = |(later, sale): (usize, &Sale)| {
            let status = if later < SHIPPING_BACKLOG { "new" } else { "shipped" };
            sale.row(status, PAST_SECONDS * later as u64 / PAST_ORDERS as u64)
        };
        let inserts = [
            format!(
                "INSERT INTO customers VALUES {}",
                Vec::from_iter((1..=CUSTOMERS).map(customer)).join(",")
            ),
            format!("INSERT INTO products VALUES {}", Vec::from_iter((1..=PRODUCTS).map(product)).join(",")),
            format!(
                "{INSERT_ORDERS} {}",
                Vec::from_iter(sales.iter().enumerate().rev().map(order)).join(",")
            ),
        ];
        self.execute_all(TABLES.into_iter().chain(inserts.iter().map(String::as_str)).collect()).await
    }

    /// Makes ten sales a second in the tables of [`Self::load_sample`], until cancelled.
    ///
    /// Users may lock, change or drop those tables, so a sale can fail. Only the first of a series is logged.
    pub async fn run_sample(&self, stop: CancellationToken) {
        let (mut rng, mut failing) = (StdRng::seed_from_u64(1), false);
        let mut next_to_ship = PAST_ORDERS - SHIPPING_BACKLOG + 1;
        while stop.run_until_cancelled(tokio::time::sleep(SALE_INTERVAL)).await.is_some() {
            let sale = Sale::random(&mut rng);
            let sell =
                format!("UPDATE products SET sold = sold + {} WHERE id = {}", sale.quantity, sale.product);
            let order = format!("{INSERT_ORDERS} {}", sale.row("new", 0));
            let ship = format!("UPDATE orders SET status = 'shipped' WHERE id = {next_to_ship}");
            let outcome = self.execute_all(vec!["BEGIN", &sell, &order, &ship, "COMMIT"]).await;
            match &outcome {
                Ok(()) => next_to_ship += 1,
                Err(error) if !failing => tracing::warn!("the sample shop could not make a sale: {error}"),
                Err(_) => {}
            }
            failing = outcome.is_err();
        }
    }

    /// Stops at the first failure. The end of the session then rolls back what is open.
    async fn execute_all(&self, statements: Vec<&str>) -> Result<()> {
        let mut session = Session::new(DEFAULT_DATABASE);
        for statement in statements {
            self.execute(statement, &mut session).await?;
        }
        Ok(())
    }
}
