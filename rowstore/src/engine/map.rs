//! An ordered map of bytes that is compact, and free to copy.
//!
//! Pairs are packed into sorted pages, and both the pages and the list of them are shared between
//! copies until written. So a reader takes a copy and works outside the store's lock, and a split,
//! a merge or a bulk load moves pages, not pairs. No page is empty.

use std::sync::Arc;

/// A page that grows beyond this is halved. An insert moves half a page on average.
const PAGE_BYTES_MAX: usize = 16 << 10;
/// Pages grow by this much, since doubling would double the memory of a randomly updated table.
const PAGE_GROWTH_BYTES: usize = 1 << 10;

/// A key and its value.
pub type Pair<'a> = (&'a [u8], &'a [u8]);

/// Where a pair's key and value end in its page. It starts where the pair before it ends.
#[derive(Clone, Copy)]
struct Slot {
    key_end: u32,
    end: u32,
}

#[derive(Clone, Default)]
struct Page {
    bytes: Vec<u8>,
    slots: Vec<Slot>,
}

impl Page {
    fn start(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(0, |previous| self.slots[previous].end as usize)
    }

    fn pair(&self, index: usize) -> Pair<'_> {
        let (key_end, end) = (self.slots[index].key_end as usize, self.slots[index].end as usize);
        (&self.bytes[self.start(index)..key_end], &self.bytes[key_end..end])
    }

    /// The number of pairs below `key`.
    fn rank(&self, key: &[u8]) -> usize {
        let (mut low, mut high) = (0, self.slots.len());
        while low < high {
            let middle = low.midpoint(high);
            if self.pair(middle).0 < key { low = middle + 1 } else { high = middle }
        }
        low
    }

    fn insert(&mut self, index: usize, key: &[u8], value: &[u8]) {
        let (start, old_len, added) = (self.start(index), self.bytes.len(), key.len() + value.len());
        if self.bytes.capacity() < old_len + added {
            self.bytes.reserve_exact(added + PAGE_GROWTH_BYTES);
        }
        self.bytes.extend_from_slice(key);
        self.bytes.extend_from_slice(value);
        if start < old_len {
            self.bytes.copy_within(start..old_len, start + added);
            self.bytes[start..][..key.len()].copy_from_slice(key);
            self.bytes[start + key.len()..][..value.len()].copy_from_slice(value);
        }
        for slot in &mut self.slots[index..] {
            *slot = Slot { key_end: slot.key_end + added as u32, end: slot.end + added as u32 };
        }
        self.slots.insert(index, Slot { key_end: (start + key.len()) as u32, end: (start + added) as u32 });
    }

    /// Returns the bytes freed.
    fn remove(&mut self, index: usize) -> usize {
        let range = self.start(index)..self.slots.remove(index).end as usize;
        let removed = range.len();
        self.bytes.drain(range);
        self.shift_down(index, removed);
        removed
    }

    fn split_off(&mut self, index: usize) -> Page {
        let start = self.start(index);
        let mut right = Page { bytes: self.bytes.split_off(start), slots: self.slots.split_off(index) };
        right.shift_down(0, start);
        self.bytes.shrink_to_fit();
        self.slots.shrink_to_fit();
        right
    }

    fn shift_down(&mut self, from: usize, bytes: usize) {
        for slot in &mut self.slots[from..] {
            *slot = Slot { key_end: slot.key_end - bytes as u32, end: slot.end - bytes as u32 };
        }
    }
}

/// An ordered map from bytes to bytes. Cloning takes constant time.
#[derive(Clone, Default)]
pub struct Map {
    pages: Arc<Vec<Arc<Page>>>,
    bytes: usize,
}

impl Map {
    /// The total length of the keys and values.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.pages.is_empty()
    }

    /// The page that `key` belongs in, and the number of that page's pairs below it.
    fn locate(&self, key: &[u8]) -> (usize, usize) {
        let page = self.pages.partition_point(|page| page.pair(0).0 <= key).saturating_sub(1);
        (page, self.pages.get(page).map_or(0, |page| page.rank(key)))
    }

    fn value_at(&self, (page, index): (usize, usize), key: &[u8]) -> Option<&[u8]> {
        let (found, value) = self.pages.get(page).filter(|page| index < page.slots.len())?.pair(index);
        (found == key).then_some(value)
    }

    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.value_at(self.locate(key), key)
    }

    /// The pairs from `start` to just before `end`. An empty `end` is unbounded, as a region's is.
    pub fn range<'a>(
        &'a self,
        start: &[u8],
        end: &[u8],
    ) -> impl DoubleEndedIterator<Item = Pair<'a>> + use<'a> {
        let from = self.locate(start);
        let to = if end.is_empty() { (self.pages.len(), 0) } else { self.locate(end) };
        (from.0..self.pages.len().min(to.0 + 1)).flat_map(move |number| {
            let page = &self.pages[number];
            let low = if number == from.0 { from.1 } else { 0 };
            let high = if number == to.0 { to.1 } else { page.slots.len() };
            (low..high).map(|index| page.pair(index))
        })
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Pair<'_>> {
        self.range(&[], &[])
    }

    pub fn put(&mut self, key: &[u8], value: &[u8]) {
        let (number, index) = self.locate(key);
        let replaces = self.value_at((number, index), key).is_some();
        let pages = Arc::make_mut(&mut self.pages);
        if pages.is_empty() {
            pages.push(Arc::default());
        }
        let page = Arc::make_mut(&mut pages[number]);
        if replaces {
            self.bytes -= page.remove(index);
        }
        page.insert(index, key, value);
        self.bytes += key.len() + value.len();
        if page.bytes.len() > PAGE_BYTES_MAX && page.slots.len() > 1 {
            let right = page.split_off(page.slots.len() / 2);
            pages.insert(number + 1, Arc::new(right));
        }
    }

    pub fn delete(&mut self, key: &[u8]) {
        let (number, index) = self.locate(key);
        if self.value_at((number, index), key).is_none() {
            return;
        }
        let pages = Arc::make_mut(&mut self.pages);
        let page = Arc::make_mut(&mut pages[number]);
        self.bytes -= page.remove(index);
        if page.slots.is_empty() {
            pages.remove(number);
        }
    }

    /// Removes and returns the pairs at or above `key`.
    fn split_off(&mut self, key: &[u8]) -> Map {
        let (number, index) = self.locate(key);
        let pages = Arc::make_mut(&mut self.pages);
        let mut right = pages.split_off(if index == 0 { number } else { number + 1 });
        if index > 0 && index < pages[number].slots.len() {
            right.insert(0, Arc::new(Arc::make_mut(&mut pages[number]).split_off(index)));
        }
        let bytes = right.iter().map(|page| page.bytes.len()).sum();
        self.bytes -= bytes;
        Map { pages: Arc::new(right), bytes }
    }

    /// Removes and returns the pairs of a range.
    pub fn take(&mut self, start: &[u8], end: &[u8]) -> Map {
        let mut taken = self.split_off(start);
        if !end.is_empty() {
            self.absorb(&taken.split_off(end));
        }
        taken
    }

    /// Adds the pairs of `other`: by whole pages, if none of ours lies among them.
    pub fn absorb(&mut self, other: &Map) {
        let (Some((first, _)), Some((last, _))) = (other.iter().next(), other.iter().next_back()) else {
            return;
        };
        if self.range(first, &[]).next().is_some_and(|(key, _)| key <= last) {
            return other.iter().for_each(|(key, value)| self.put(key, value));
        }
        let right = self.split_off(first);
        Arc::make_mut(&mut self.pages).extend(other.pages.iter().chain(right.pages.iter()).cloned());
        self.bytes += other.bytes + right.bytes;
    }
}

/// Packs pairs that come in ascending order into full pages.
#[derive(Default)]
pub struct MapBuilder {
    pages: Vec<Arc<Page>>,
    open: Page,
}

impl MapBuilder {
    /// `key` must be above every key pushed before.
    pub fn push(&mut self, key: &[u8], value: &[u8]) {
        // Room is left for a few updates, so that the first does not halve the page.
        if self.open.bytes.len() + key.len() + value.len() > PAGE_BYTES_MAX * 3 / 4 {
            self.seal();
        }
        self.open.insert(self.open.slots.len(), key, value);
    }

    fn seal(&mut self) {
        if !self.open.slots.is_empty() {
            self.pages.push(Arc::new(self.open.clone()));
            self.open.bytes.clear();
            self.open.slots.clear();
        }
    }

    pub fn finish(mut self) -> Map {
        self.seal();
        Map { bytes: self.pages.iter().map(|page| page.bytes.len()).sum(), pages: Arc::new(self.pages) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    type Model = BTreeMap<Vec<u8>, Vec<u8>>;

    fn key(rng: &mut StdRng) -> Vec<u8> {
        rng.random_range(0..600u16).to_be_bytes().to_vec()
    }

    fn value(rng: &mut StdRng) -> Vec<u8> {
        let longest = if rng.random_ratio(1, 50) { 2 * PAGE_BYTES_MAX } else { 1500 };
        vec![rng.random(); rng.random_range(0..longest)]
    }

    fn agrees(map: &Map, model: &Model, start: &[u8], end: &[u8]) -> bool {
        let inside = |key: &[u8]| key >= start && key < end;
        let expected = model.iter().map(|(key, value)| (&key[..], &value[..])).filter(|pair| inside(pair.0));
        map.range(start, end).eq(expected.clone())
            && map.range(start, end).rev().eq(expected.rev())
            && map.get(start) == model.get(start).map(Vec::as_slice)
            && map.bytes() == model.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>()
    }

    #[test]
    fn the_map_and_its_old_copies_agree_with_a_model() {
        for seed in 0..8 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let (mut map, mut model) = (Map::default(), Model::new());
            let mut old = (map.clone(), model.clone());
            for _ in 0..1000 {
                let at = key(rng);
                match rng.random_range(0..40) {
                    0 => old = (map.clone(), model.clone()),
                    1 => {
                        let end = key(rng);
                        let taken = map.take(&at, &end);
                        let mut expected =
                            model.extract_if(.., |key, _| (&at..&end).contains(&key)).collect();
                        assert!(agrees(&taken, &expected, &[], &[255]), "seed {seed}");
                        assert!(agrees(&map, &model, &[], &[255]), "seed {seed}");
                        map.absorb(&taken);
                        model.append(&mut expected);
                    }
                    2 => {
                        let mut run: Model =
                            (0..rng.random_range(0..30)).map(|_| (key(rng), value(rng))).collect();
                        let mut builder = MapBuilder::default();
                        run.iter().for_each(|(key, value)| builder.push(key, value));
                        map.absorb(&builder.finish());
                        model.append(&mut run);
                    }
                    3..20 => {
                        map.delete(&at);
                        model.remove(&at);
                    }
                    _ => {
                        let value = value(rng);
                        map.put(&at, &value);
                        model.insert(at.clone(), value);
                    }
                }
                assert!(agrees(&map, &model, &at, &key(rng)), "seed {seed}");
                assert!(agrees(&old.0, &old.1, &at, &key(rng)), "seed {seed}");
            }
            assert!(map.pages.len() > 10, "seed {seed}");
        }
    }
}
