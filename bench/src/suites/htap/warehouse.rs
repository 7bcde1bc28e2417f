//! One TPC-C warehouse, kept in memory: its first rows, and the three transactions that write.
//!
//! A transaction changes the rows here and returns what to commit. None touches another warehouse, so each
//! warehouse has one terminal, and no two conflict.

use std::collections::BTreeMap;

use super::random::Random;
use super::tables::{Cell, Row, Table, row};

const DISTRICTS: i64 = 10;
/// Of a district, which starts with as many orders.
const CUSTOMERS: i64 = 3000;
const DELIVERED_AT_FIRST: i64 = 2100;
const ITEMS: i64 = 100_000;
const SUPPLIERS: i64 = 10_000;
/// 2008 began then. The queries ask for 2007 to 2012.
const START_SECONDS: i64 = 1_199_145_600;
const FIRST_ORDERS_APART_SECONDS: i64 = 30_000;

/// The positions of the columns that transactions use.
const W_YTD: usize = 1;
const D_YTD: usize = 2;
const D_NEXT_O_ID: usize = 3;
const C_BALANCE: usize = 3;
const C_YTD_PAYMENT: usize = 4;
const C_PAYMENT_CNT: usize = 5;
const C_DELIVERY_CNT: usize = 6;
const C_CREDIT: usize = 7;
const C_DATA: usize = 8;
const O_C_ID: usize = 3;
const O_CARRIER_ID: usize = 4;
const O_OL_CNT: usize = 5;
const OL_DELIVERY_D: usize = 4;
const OL_AMOUNT: usize = 5;
const S_QUANTITY: usize = 2;
const S_YTD: usize = 3;
const S_ORDER_CNT: usize = 4;

/// A table, and the primary key without the warehouse, padded with zeros.
type Key = (Table, [i64; 3]);

/// A row as a transaction leaves it, or as it was when deleted.
pub struct Change {
    pub table: Table,
    pub row: Row,
    pub is_deleted: bool,
}

pub struct Warehouse {
    id: i64,
    random: Random,
    rows: BTreeMap<Key, Row>,
    /// What the transaction in hand has written, and the rows that it has deleted.
    touched: BTreeMap<Key, Option<Row>>,
    payments: i64,
    now_seconds: i64,
}

/// An item's price in cents.
fn price(item: i64) -> i64 {
    Random::new(item).number(100..=10_000)
}

/// The tables that no transaction writes.
pub fn fixed_rows() -> Vec<(Table, Row)> {
    let (mut random, mut rows) = (Random::new(0), Vec::new());
    for id in 1..=ITEMS {
        let numbers = [id, price(id), random.number(1..=10_000)];
        rows.push((Table::Item, row(&numbers, [random.text(14..=24), random.text(26..=50)])));
    }
    // A customer's nation is the first character of its state.
    let nations = Vec::from_iter(('0'..='9').chain('A'..='Z').chain('a'..='z'));
    for id in 0..SUPPLIERS {
        let numbers = [id, nations[random.number(0..=61) as usize] as i64, random.number(-99_999..=999_999)];
        let texts =
            [format!("Supplier#{id:09}"), random.text(10..=40), random.digits(15), random.text(25..=100)];
        rows.push((Table::Supplier, row(&numbers, texts)));
    }
    for (number, key) in (0..).zip(nations) {
        // The queries name two, which are in Europe and Asia.
        let name = match number {
            2 => "Cambodia".into(),
            3 => "Germany".into(),
            _ => format!("Nation {key}"),
        };
        rows.push((Table::Nation, row(&[key as i64, number % 5], [name, random.text(31..=114)])));
    }
    for (id, name) in (0..).zip(["Africa", "America", "Asia", "Europe", "Middle East"]) {
        rows.push((Table::Region, row(&[id], [name.into(), random.text(31..=115)])));
    }
    rows
}

impl Warehouse {
    pub fn new(id: i64) -> Self {
        let (rows, touched) = Default::default();
        let mut new =
            Self { id, random: Random::new(id), rows, touched, payments: 0, now_seconds: START_SECONDS };
        new.insert_site((Table::Warehouse, [0; 3]), &[id, 30_000_000]);
        for item in 1..=ITEMS {
            let numbers = [id, item, new.random.number(10..=100), 0, 0, 0];
            let texts = (0..=DISTRICTS).map(|n| new.random.text(if n == 0 { 26..=50 } else { 24..=24 }));
            new.rows.insert((Table::Stock, [item, 0, 0]), row(&numbers, texts));
        }
        (1..=DISTRICTS).for_each(|district| new.fill_district(district));
        new.touched.clear();
        new
    }

    /// A warehouse or a district: `numbers`, a tax rate and an address.
    fn insert_site(&mut self, key: Key, numbers: &[i64]) {
        let (tax, name) = (self.random.number(0..=2000), self.random.text(6..=10));
        self.rows.insert(key, row(&[numbers, &[tax]].concat(), self.random.address(name)));
    }

    fn fill_district(&mut self, district: i64) {
        self.insert_site((Table::District, [district, 0, 0]), &[self.id, district, 3_000_000, CUSTOMERS + 1]);
        self.now_seconds = START_SECONDS;
        for (order, customer) in (1..).zip(self.random.shuffled(CUSTOMERS)) {
            let random = &mut self.random;
            let credit = if random.number(1..=10) == 1 { "BC" } else { "GC" };
            let mut cells = row(
                &[self.id, district, customer, -1000, 1000, 1, 0],
                [credit.into(), random.text(300..=500)],
            );
            let numbers = [5_000_000, random.number(0..=5000), START_SECONDS];
            cells.extend(row(&numbers, [random.digits(16), random.text(8..=16), "OE".into()]));
            let name = random.last_name();
            cells.extend(row(&[], random.address(name)));
            self.rows.insert((Table::Customer, [district, customer, 0]), cells);
            self.record_payment(district, customer, 1000);

            self.now_seconds += FIRST_ORDERS_APART_SECONDS;
            let is_delivered = order <= DELIVERED_AT_FIRST;
            let line = |random: &mut Random| {
                [random.number(1..=ITEMS), 5, if is_delivered { 0 } else { random.number(1..=999_999) }]
            };
            let lines = Vec::from_iter((0..self.random.number(5..=15)).map(|_| line(&mut self.random)));
            self.insert_order(district, order, customer, &lines);
            if is_delivered {
                self.deliver(district, order);
            }
        }
    }

    /// All its rows, in key order.
    pub fn rows(&self) -> impl Iterator<Item = (Table, &Row)> {
        self.rows.iter().map(|((table, _), row)| (*table, row))
    }

    /// The next transaction of TPC-C's mix, without its 8% that only read.
    pub fn transact(&mut self) -> Vec<Change> {
        self.now_seconds += 1;
        let (district, customer) = (self.random.number(1..=DISTRICTS), self.random.skewed(1023, CUSTOMERS));
        match self.random.number(1..=92) {
            1..=45 => self.new_order(district, customer),
            46..=88 => self.payment(district, customer),
            _ => self.delivery(),
        }
        let change = |(key, deleted): (Key, Option<Row>)| Change {
            table: key.0,
            is_deleted: deleted.is_some(),
            row: deleted.unwrap_or_else(|| self.rows[&key].clone()),
        };
        std::mem::take(&mut self.touched).into_iter().map(change).collect()
    }

    fn new_order(&mut self, district: i64, customer: i64) {
        let order = self.add((Table::District, [district, 0, 0]), &[(D_NEXT_O_ID, 1)]) - 1;
        let mut lines = Vec::new();
        for _ in 0..self.random.number(5..=15) {
            let (item, quantity) = (self.random.skewed(8191, ITEMS), self.random.number(1..=10));
            let stock = (Table::Stock, [item, 0, 0]);
            if self.add(stock, &[(S_YTD, quantity), (S_ORDER_CNT, 1), (S_QUANTITY, -quantity)]) < 10 {
                self.add(stock, &[(S_QUANTITY, 91)]);
            }
            lines.push([item, quantity, quantity * price(item)]);
        }
        self.insert_order(district, order, customer, &lines);
    }

    /// Each line is an item, a quantity and an amount.
    fn insert_order(&mut self, district: i64, order: i64, customer: i64, lines: &[[i64; 3]]) {
        let mut cells =
            row(&[self.id, district, order, customer, 0, lines.len() as i64, 1, self.now_seconds], []);
        cells[O_CARRIER_ID] = Cell::Null;
        self.insert((Table::Orders, [district, order, 0]), cells);
        self.insert((Table::NewOrder, [district, order, 0]), row(&[self.id, district, order], []));
        for (number, &[item, quantity, amount]) in (1..).zip(lines) {
            let numbers = [self.id, district, order, number, 0, amount, item, self.id, quantity];
            let mut cells = row(&numbers, [self.random.text(24..=24)]);
            cells[OL_DELIVERY_D] = Cell::Null;
            self.insert((Table::OrderLine, [district, order, number]), cells);
        }
    }

    fn payment(&mut self, district: i64, customer: i64) {
        let (amount, key) = (self.random.number(100..=500_000), (Table::Customer, [district, customer, 0]));
        self.add((Table::Warehouse, [0; 3]), &[(W_YTD, amount)]);
        self.add((Table::District, [district, 0, 0]), &[(D_YTD, amount)]);
        self.add(key, &[(C_BALANCE, -amount), (C_YTD_PAYMENT, amount), (C_PAYMENT_CNT, 1)]);
        let cells = self.edit(key);
        if let (Some("BC"), Some(data)) = (cells[C_CREDIT].text(), cells[C_DATA].text()) {
            let longer = format!("{customer} {district} {amount}|{data}");
            cells[C_DATA] = Cell::Text(longer[..longer.len().min(500)].into());
        }
        self.record_payment(district, customer, amount);
    }

    fn record_payment(&mut self, district: i64, customer: i64, amount: i64) {
        self.payments += 1;
        let numbers = [self.id, self.payments, district, customer, self.now_seconds, amount];
        let cells = row(&numbers, [self.random.text(12..=24)]);
        self.insert((Table::History, [self.payments, 0, 0]), cells);
    }

    fn delivery(&mut self) {
        for district in 1..=DISTRICTS {
            let waiting = (Table::NewOrder, [district, 0, 0])..(Table::NewOrder, [district + 1, 0, 0]);
            if let Some((&(_, [_, order, _]), _)) = self.rows.range(waiting).next() {
                let (customer, amount) = self.deliver(district, order);
                self.add(
                    (Table::Customer, [district, customer, 0]),
                    &[(C_BALANCE, amount), (C_DELIVERY_CNT, 1)],
                );
            }
        }
    }

    /// Returns the order's customer and amount.
    fn deliver(&mut self, district: i64, order: i64) -> (i64, i64) {
        let waiting = (Table::NewOrder, [district, order, 0]);
        self.touched.insert(waiting, self.rows.remove(&waiting));
        let (carrier, now) = (self.random.number(1..=10), self.now_seconds);
        let cells = self.edit((Table::Orders, [district, order, 0]));
        cells[O_CARRIER_ID] = Cell::Number(carrier);
        let (customer, lines, mut amount) = (number(&cells[O_C_ID]), number(&cells[O_OL_CNT]), 0);
        for line in 1..=lines {
            let cells = self.edit((Table::OrderLine, [district, order, line]));
            cells[OL_DELIVERY_D] = Cell::Number(now);
            amount += number(&cells[OL_AMOUNT]);
        }
        (customer, amount)
    }

    fn insert(&mut self, key: Key, cells: Row) {
        self.rows.insert(key, cells);
        self.touched.insert(key, None);
    }

    fn edit(&mut self, key: Key) -> &mut Row {
        self.touched.insert(key, None);
        self.rows.get_mut(&key).expect("a transaction edits rows that exist")
    }

    /// Adds to some columns of a row, and returns the last one's new value.
    fn add(&mut self, key: Key, terms: &[(usize, i64)]) -> i64 {
        let (cells, mut sum) = (self.edit(key), 0);
        for &(column, term) in terms {
            sum = number(&cells[column]) + term;
            cells[column] = Cell::Number(sum);
        }
        sum
    }
}

fn number(cell: &Cell) -> i64 {
    cell.number().expect("the column holds a number")
}
