//! Turns a schema's nodes into [`Shapes`]: it multiplies out the alternatives, intersects the
//! constraints within each, and drops whatever no value fits.

use super::constraints::{ARRAY, BOOLEAN, Constraints, NULL, NUMBER, NodeId, OBJECT, STRING};
use super::keywords::Node;
use super::{
    Array, Count, Numbers, Object, Pattern, Property, ROOT, Shape, Shapes, Strings, ValueId,
};
use crate::grammar::unenforceable;
use lorabay_types::Result;
use serde_json::Value;
use std::collections::{HashMap, HashSet};

/// How far an error follows required properties to the one that no value fits.
const EXPLAINED_DEPTH: usize = 8;

pub fn shapes(nodes: &[Node]) -> Result<Shapes> {
    let mut normalizer = Normalizer { nodes, ..Normalizer::default() };
    normalizer.value(vec![0]);
    let overlaps = normalizer.finish_values()?;
    let overlaps: Vec<_> = overlaps.into_iter().map(|nodes| normalizer.value(nodes)).collect();
    normalizer.finish_values()?;

    let is_satisfiable = satisfiable_values(&normalizer.values);
    if overlaps.iter().any(|id| is_satisfiable[*id]) {
        return Err(unenforceable("the branches of a `oneOf` overlap"));
    }
    if !is_satisfiable[ROOT] {
        let cause = normalizer.explain(ROOT, &is_satisfiable, EXPLAINED_DEPTH);
        return Err(unenforceable(format!("no value fits it: {cause}")));
    }
    for shapes in &mut normalizer.values {
        shapes.retain(|shape| is_satisfiable_shape(shape, &is_satisfiable));
        shapes.iter_mut().for_each(|shape| drop_unsatisfiable_parts(shape, &is_satisfiable));
    }
    Ok(Shapes(normalizer.values))
}

/// One way to choose among the branches of some schemas.
#[derive(Clone, Default)]
struct Alternative<'a> {
    /// The constraint nodes, all of which a value must satisfy.
    constraints: Vec<NodeId>,
    /// For each `oneOf`, the branches after the chosen one.
    later_branches: Vec<&'a [NodeId]>,
}

#[derive(Default)]
struct Normalizer<'a> {
    nodes: &'a [Node],
    /// For each [`ValueId`], the nodes that such a value must fit.
    conjunctions: Vec<Vec<NodeId>>,
    ids: HashMap<Vec<NodeId>, ValueId>,
    /// The shapes of the conjunctions that have been processed so far.
    values: Vec<Vec<Shape>>,
    /// Why a value has lost a shape.
    contradictions: HashMap<ValueId, &'static str>,
}

impl<'a> Normalizer<'a> {
    /// Returns the id of the values that fit all these nodes. Their shapes are computed later.
    ///
    /// A bare `$ref` gets the id of its target, so all its uses share one set of grammar rules.
    fn value(&mut self, mut nodes: Vec<NodeId>) -> ValueId {
        for node in &mut nodes {
            *node = self.follow_references(*node);
        }
        let mut seen = HashSet::new();
        nodes.retain(|node| seen.insert(*node));
        *self.ids.entry(nodes).or_insert_with_key(|nodes| {
            self.conjunctions.push(nodes.clone());
            self.conjunctions.len() - 1
        })
    }

    /// Skips the nodes that only wrap one other node.
    fn follow_references(&self, start: NodeId) -> NodeId {
        let mut node = start;
        for _ in 0..self.nodes.len() {
            match &self.nodes[node] {
                Node::AllOf(parts) if parts.len() == 1 => node = parts[0],
                _ => return node,
            }
        }
        // The references form a cycle, which `expand` reports.
        start
    }

    /// Computes the shapes of all values that have an id. Returns the conjunctions that must be
    /// unsatisfiable, since a value that fits one would match two branches of a `oneOf`.
    fn finish_values(&mut self) -> Result<Vec<Vec<NodeId>>> {
        let mut overlaps = Vec::new();
        while let Some(nodes) = self.conjunctions.get(self.values.len()).cloned() {
            let mut alternatives = vec![Alternative::default()];
            for node in nodes {
                alternatives = self.expand(node, alternatives, &mut Vec::new())?;
            }
            let mut shapes = Vec::new();
            for Alternative { constraints, later_branches } in alternatives {
                let later_branches = later_branches.into_iter().flatten();
                overlaps
                    .extend(later_branches.map(|branch| [&constraints[..], &[*branch]].concat()));
                shapes.extend(self.intersect(&constraints));
            }
            self.values.push(shapes);
        }
        Ok(overlaps)
    }

    /// Adds a node to each alternative. `path` has the nodes that led to it.
    fn expand(
        &self,
        node: NodeId,
        mut alternatives: Vec<Alternative<'a>>,
        path: &mut Vec<NodeId>,
    ) -> Result<Vec<Alternative<'a>>> {
        if path.contains(&node) {
            return Err(unenforceable("a `$ref` leads back to itself"));
        }
        path.push(node);
        match &self.nodes[node] {
            Node::Constraints(_) => {
                for alternative in &mut alternatives {
                    if !alternative.constraints.contains(&node) {
                        alternative.constraints.push(node);
                    }
                }
            }
            Node::AllOf(parts) => {
                for part in parts {
                    alternatives = self.expand(*part, alternatives, path)?;
                }
            }
            union @ (Node::AnyOf(branches) | Node::OneOf(branches)) => {
                let before = std::mem::take(&mut alternatives);
                for (index, branch) in branches.iter().enumerate() {
                    for mut alternative in self.expand(*branch, before.clone(), path)? {
                        if matches!(union, Node::OneOf(_)) {
                            alternative.later_branches.push(&branches[index + 1..]);
                        }
                        alternatives.push(alternative);
                    }
                }
            }
        }
        path.pop();
        Ok(alternatives)
    }

    /// Returns the shapes of the values that satisfy all these constraints.
    fn intersect(&mut self, nodes: &[NodeId]) -> Vec<Shape> {
        let conjuncts = nodes.iter().filter_map(|node| match &self.nodes[*node] {
            Node::Constraints(constraints) => Some(&**constraints),
            _ => None,
        });
        let conjuncts: Vec<&'a Constraints> = conjuncts.collect();
        let allows =
            |kind: u8| conjuncts.iter().all(|conjunct| conjunct.excluded_types & kind == 0);
        let mut constants = conjuncts.iter().filter_map(|conjunct| conjunct.constant.as_ref());
        let constant = constants.next();
        if constants.any(|other| Some(other) != constant) {
            return Vec::new();
        }

        let mut shapes = Vec::new();
        if allows(NULL) {
            shapes.push(Shape::Constant(Value::Null));
        }
        if allows(BOOLEAN) {
            let words = constant.map_or(vec![true.into(), false.into()], |word| vec![word.clone()]);
            shapes.extend(words.into_iter().map(Shape::Constant));
        }
        if allows(NUMBER) {
            shapes.extend(self.number(&conjuncts));
        }
        if allows(STRING) {
            shapes.extend(self.string(&conjuncts, constant.and_then(Value::as_str)));
        }
        if allows(ARRAY) {
            shapes.push(Shape::Array(self.array(&conjuncts)));
        }
        if allows(OBJECT) {
            shapes.push(Shape::Object(self.object(&conjuncts)));
        }
        shapes
    }

    /// Records why the current value has lost a shape.
    fn contradiction(&mut self, cause: &'static str) -> Option<Shape> {
        self.contradictions.insert(self.values.len(), cause);
        None
    }

    fn number(&mut self, conjuncts: &[&Constraints]) -> Option<Shape> {
        let mut numbers = Numbers::default();
        conjuncts.iter().for_each(|conjunct| numbers.intersect(&conjunct.numbers));
        if numbers.is_empty() {
            return self.contradiction("no number lies between its minimum and maximum");
        }
        Some(Shape::Number(numbers))
    }

    fn string(&mut self, conjuncts: &[&Constraints], constant: Option<&str>) -> Option<Shape> {
        let mut strings = Strings::default();
        conjuncts.iter().for_each(|conjunct| strings.intersect(&conjunct.strings));
        match constant {
            Some(text) if strings.contains(text) => Some(Shape::Constant(text.into())),
            None if !strings.is_empty() => Some(Shape::String(strings)),
            _ => self.contradiction("no string has its length and pattern"),
        }
    }

    fn array(&mut self, conjuncts: &[&Constraints]) -> Array {
        let mut item = |index: usize| {
            let nodes = conjuncts.iter().filter_map(|conjunct| {
                conjunct.prefix_items.get(index).copied().or(conjunct.items)
            });
            self.value(nodes.collect())
        };
        let prefix_length =
            conjuncts.iter().map(|conjunct| conjunct.prefix_items.len()).max().unwrap_or(0);
        Array {
            prefix: (0..prefix_length).map(&mut item).collect(),
            items: item(prefix_length),
            count: conjuncts
                .iter()
                .fold(Count::default(), |count, conjunct| count.and(conjunct.item_count)),
        }
    }

    fn object(&mut self, conjuncts: &[&Constraints]) -> Object {
        let required = || conjuncts.iter().flat_map(|conjunct| &conjunct.required);
        let required_keys: HashSet<_> = required().collect();
        let mut seen = HashSet::new();
        let keys = conjuncts.iter().flat_map(|conjunct| &conjunct.keys).chain(required());
        let mut properties = Vec::new();
        for key in keys.filter(|key| seen.insert(*key)) {
            let nodes = conjuncts.iter().flat_map(|conjunct| nodes_of_key(conjunct, key));
            let value = self.value(nodes.collect());
            properties.push(Property {
                key: key.clone(),
                value,
                is_required: required_keys.contains(key),
            });
        }
        let unlisted = unlisted_keys(conjuncts, &properties).into_iter();
        Object {
            unlisted: unlisted.map(|set| (set.keys, self.value(set.nodes))).collect(),
            properties,
            count: conjuncts
                .iter()
                .fold(Count::default(), |count, conjunct| count.and(conjunct.property_count)),
        }
    }

    /// Describes why no value fits, for an error message.
    fn explain(&self, id: ValueId, is_satisfiable: &[bool], depth: usize) -> String {
        match self.values[id].first() {
            Some(Shape::Object(object)) => {
                match object.required().find(|property| !is_satisfiable[property.value]) {
                    Some(Property { key, value, .. }) if depth > 0 => {
                        format!("in {key:?}, {}", self.explain(*value, is_satisfiable, depth - 1))
                    }
                    Some(_) => "required properties nest too deeply".into(),
                    None => "no object has a number of properties within its bounds".into(),
                }
            }
            Some(_) => "no array has a number of items within its bounds".into(),
            None => self
                .contradictions
                .get(&id)
                .copied()
                .unwrap_or("it allows no type or constant")
                .into(),
        }
    }
}

/// Returns the nodes that the value of a key must fit.
fn nodes_of_key(constraints: &Constraints, key: &str) -> Vec<NodeId> {
    let matching =
        constraints.pattern_properties.iter().filter(|(pattern, _)| pattern.matches(key));
    let mut nodes = Vec::from_iter(constraints.properties.get(key).copied());
    nodes.extend(matching.map(|(_, node)| *node));
    if nodes.is_empty() {
        nodes.extend(constraints.additional_properties);
    }
    nodes
}

/// Keys whose values must fit the same nodes.
#[derive(Clone, Default)]
struct KeySet {
    keys: Strings,
    nodes: Vec<NodeId>,
    /// Whether the keys match a pattern of the constraints that are being applied.
    is_matched: bool,
}

/// Splits the keys that are not listed by the patterns that they match.
fn unlisted_keys(conjuncts: &[&Constraints], listed: &[Property]) -> Vec<KeySet> {
    let mut sets = vec![KeySet::default()];
    if !listed.is_empty() {
        sets[0].keys.excluded.push(Pattern::one_of(listed.iter().map(|property| &*property.key)));
    }
    for constraints in conjuncts {
        for (pattern, node) in &constraints.pattern_properties {
            let mut matching = sets.clone();
            for set in &mut matching {
                set.keys.patterns.push(pattern.clone());
                set.nodes.push(*node);
                set.is_matched = true;
            }
            sets.iter_mut().for_each(|set| set.keys.excluded.push(pattern.clone()));
            sets.extend(matching);
            sets.retain(|set| !set.keys.is_empty());
        }
        for set in &mut sets {
            if !std::mem::take(&mut set.is_matched) {
                set.nodes.extend(constraints.additional_properties);
            }
        }
    }
    sets
}

/// Returns for each [`ValueId`] whether any finite value fits.
fn satisfiable_values(values: &[Vec<Shape>]) -> Vec<bool> {
    let mut is_satisfiable = vec![false; values.len()];
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        // Parts mostly have later ids than the whole, so this takes few rounds.
        for (id, shapes) in values.iter().enumerate().rev() {
            if !is_satisfiable[id]
                && shapes.iter().any(|shape| is_satisfiable_shape(shape, &is_satisfiable))
            {
                is_satisfiable[id] = true;
                has_changed = true;
            }
        }
    }
    is_satisfiable
}

/// Returns the bounds on an array's length, which ends before the first unsatisfiable item.
fn satisfiable_length(array: &Array, is_satisfiable: &[bool]) -> Count {
    let max = (0..=array.prefix.len()).find(|index| !is_satisfiable[array.item(*index)]);
    array.count.and(Count { min: 0, max })
}

fn is_satisfiable_shape(shape: &Shape, is_satisfiable: &[bool]) -> bool {
    match shape {
        Shape::Array(array) => !satisfiable_length(array, is_satisfiable).is_empty(),
        Shape::Object(object) => {
            let is_open = object.unlisted.iter().any(|(_, value)| is_satisfiable[*value]);
            let listed = object.properties.iter().filter(|property| is_satisfiable[property.value]);
            let count =
                Count { min: object.required().count(), max: (!is_open).then(|| listed.count()) };
            object.required().all(|property| is_satisfiable[property.value])
                && !object.count.and(count).is_empty()
        }
        _ => true,
    }
}

fn drop_unsatisfiable_parts(shape: &mut Shape, is_satisfiable: &[bool]) {
    match shape {
        Shape::Array(array) => {
            array.count = satisfiable_length(array, is_satisfiable);
            array.prefix.truncate(array.count.max.unwrap_or(usize::MAX));
        }
        Shape::Object(object) => {
            let has_room = object.count.max != Some(object.required().count());
            object.properties.retain(|property| {
                property.is_required || (has_room && is_satisfiable[property.value])
            });
            object.unlisted.retain(|(_, value)| has_room && is_satisfiable[*value]);
        }
        _ => {}
    }
}
