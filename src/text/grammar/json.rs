//! Rules for the JSON values that fit a schema. llguidance has a compiler for schemas too, but it fixes the order of
//! properties, and refuses valid spellings of strings and numbers.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};

use super::json_object::{Member, Object};
use super::json_string::repeated;
use super::{ALWAYS, Grammar, Notation, json_number, literal, one_of, too_complex};
use crate::Result;
use crate::text::schema::{Form, Numbers, Properties, Rigour, Schema, Strings};

/// Enough white space to indent, but a model cannot fill its reply with it.
const SPACE_PATTERN: &str = r"\x20|\n[\x20\t]{0,32}";
/// The most properties in all the forms of one subschema. Each alternative repeats those that stand beside it.
const MAX_PROPERTIES_OF_FORMS: usize = 10_000;
/// The most forms and properties that are written for one schema. References that are combined can multiply them.
const MAX_STEPS: usize = 60_000;
/// The deepest that rules may nest. Both this file and llguidance follow them by recursion.
const MAX_DEPTH: usize = 2200;

impl Grammar {
    /// Optional white space inside JSON.
    pub(in crate::text) fn json_space(&mut self) -> String {
        format!("{}?", self.lexeme(&format!("/{SPACE_PATTERN}/")))
    }

    /// The values that fit `subschema`, with properties in the schema's order.
    pub(super) fn json_in_order(&mut self, schema: &Schema, subschema: &Value) -> Result<String> {
        JsonRules { keeps_order: true, ..JsonRules::new(schema) }.value(self, subschema)
    }
}

/// The rule of a form.
enum FormRule {
    /// The rule is being written. A form that holds itself refers to it meanwhile.
    Begun { name: String, is_referred_to: bool },
    /// The finished rule, or `None` if no value fits.
    Written(Option<String>),
}

/// Writes the rules for the subschemas of one schema. Its private methods return `None` where no value fits.
pub(in crate::text) struct JsonRules<'a> {
    schema: &'a Schema,
    notation: Notation,
    /// Whether properties come in the schema's order.
    keeps_order: bool,
    /// The expression for each list of subschemas, by its text.
    expressions: HashMap<String, Option<String>>,
    /// The rule of each form, by its keywords.
    forms: HashMap<String, FormRule>,
    steps: usize,
    depth: usize,
}

impl<'a> JsonRules<'a> {
    pub(in crate::text) fn new(schema: &'a Schema) -> Self {
        Self {
            schema,
            notation: Notation::Json,
            keeps_order: false,
            expressions: HashMap::new(),
            forms: HashMap::new(),
            steps: 0,
            depth: 0,
        }
    }

    /// The object of a function's arguments.
    pub(in crate::text) fn arguments(grammar: &mut Grammar, schema: &'a Schema) -> Result<String> {
        Self::arguments_in(Notation::Json, grammar, schema)
    }

    pub(in crate::text) fn arguments_in(
        notation: Notation,
        grammar: &mut Grammar,
        schema: &'a Schema,
    ) -> Result<String> {
        let mut object = json!({"type": "object"});
        // A schema allows properties that it does not name, but a function that names some has no use for more.
        if let Some(names) = schema.forms(&schema.root).and_then(|forms| listed_names(&forms)) {
            object["properties"] = names.into_iter().map(|name| (name, true)).collect();
            object["additionalProperties"] = false.into();
        }
        Self { notation, ..Self::new(schema) }.needed(grammar, &schema.root, &object)
    }

    pub(in crate::text) fn value(&mut self, grammar: &mut Grammar, subschema: &Value) -> Result<String> {
        self.needed(grammar, subschema, &true.into())
    }

    /// A value that fits both subschemas. If there is none, a schema that is not strict keeps only the `frame`.
    fn needed(&mut self, grammar: &mut Grammar, subschema: &Value, frame: &Value) -> Result<String> {
        let mut expression = self.all_of(grammar, &[subschema, frame])?;
        if expression.is_none() && !self.is_strict() {
            expression = self.all_of(grammar, &[frame])?;
        }
        expression.ok_or_else(too_complex)
    }

    fn is_strict(&self) -> bool {
        self.schema.rigour == Rigour::Strict
    }

    fn spend(&mut self, steps: usize) -> Result<()> {
        self.steps += steps;
        if self.steps > MAX_STEPS || self.depth > MAX_DEPTH { Err(too_complex()) } else { Ok(()) }
    }

    /// The values that fit all of `subschemas`.
    fn all_of(&mut self, grammar: &mut Grammar, subschemas: &[&Value]) -> Result<Option<String>> {
        let key: String = subschemas.iter().map(|subschema| subschema.to_string()).collect();
        if let Some(expression) = self.expressions.get(&key) {
            return Ok(expression.clone());
        }
        let is_small =
            |forms: &Vec<Form>| forms.iter().map(|form| form.names().len()).sum::<usize>() <= MAX_PROPERTIES_OF_FORMS;
        let forms = match self.schema.forms_of_all(subschemas).filter(is_small) {
            Some(forms) => forms,
            None if self.is_strict() => return Err(too_complex()),
            // The alternatives are too many, so only the keywords beside them hold.
            None => vec![Form { parts: subschemas.to_vec() }],
        };
        let mut rules = Vec::new();
        for form in &forms {
            rules.extend(self.form(grammar, form)?);
        }
        if rules.is_empty() && !self.is_strict() {
            for form in &forms {
                rules.extend(self.form(grammar, &Form { parts: form.outline().iter().collect() })?);
            }
        }
        let expression = if rules.len() > 1 { Some(grammar.rule(&rules.join(" | "))) } else { rules.pop() };
        self.expressions.insert(key, expression.clone());
        Ok(expression)
    }

    fn form(&mut self, grammar: &mut Grammar, form: &Form) -> Result<Option<String>> {
        self.spend(1)?;
        let (key, form) = form.distinct_parts();
        match self.forms.get_mut(&key) {
            Some(FormRule::Written(rule)) => return Ok(rule.clone()),
            Some(FormRule::Begun { name, is_referred_to }) => {
                *is_referred_to = true;
                return Ok(Some(name.clone()));
            }
            None => {}
        }
        let name = grammar.reserve();
        self.forms.insert(key.clone(), FormRule::Begun { name: name.clone(), is_referred_to: false });
        self.depth += 1;
        let mut alternatives = match form.fitting_choices() {
            Some(choices) => self.choices(grammar, &form, &choices)?,
            None => self.types(grammar, &form)?,
        };
        self.depth -= 1;
        grammar.check_size()?;

        let is_referred_to = matches!(self.forms[&key], FormRule::Begun { is_referred_to: true, .. });
        if is_referred_to && alternatives.is_empty() {
            return Err(too_complex());
        }
        let rule = if is_referred_to || alternatives.len() > 1 {
            grammar.define(&name, &alternatives.join(" | "));
            Some(name)
        } else {
            alternatives.pop()
        };
        self.forms.insert(key, FormRule::Written(rule.clone()));
        Ok(rule)
    }

    /// Expressions for the `choices` that `form` lists.
    fn choices(&mut self, grammar: &mut Grammar, form: &Form, choices: &[&Value]) -> Result<Vec<String>> {
        let (mut scalars, mut texts, mut alternatives) = (Vec::new(), Vec::new(), Vec::new());
        for choice in choices {
            match choice {
                Value::Null => scalars.push(self.notation.null()),
                Value::Bool(_) => scalars.push(literal(&choice.to_string())),
                Value::Number(number) => scalars.push(json_number::range(&Numbers::only(number))),
                Value::String(text) => texts.push(text.as_str()),
                Value::Array(items) => {
                    let prefix: Vec<_> = items.iter().map(|item| json!({"const": item})).collect();
                    let only = json!({"prefixItems": prefix, "items": false, "minItems": items.len()});
                    alternatives.extend(self.array(grammar, &form.with(&only))?);
                }
                Value::Object(fields) => {
                    let properties: Map<_, _> =
                        fields.iter().map(|(name, value)| (name.clone(), json!({"const": value}))).collect();
                    let names: Vec<_> = fields.keys().collect();
                    let only = json!({"properties": properties, "required": names, "additionalProperties": false});
                    alternatives.extend(self.object(grammar, &form.with(&only))?);
                }
            }
        }
        if !texts.is_empty() {
            alternatives.push(self.notation.one_string_of(grammar, &texts));
        }
        if !scalars.is_empty() {
            alternatives.push(grammar.lexeme(&scalars.join(" | ")));
        }
        Ok(alternatives)
    }

    /// An expression for each type of value that `form` allows.
    fn types(&mut self, grammar: &mut Grammar, form: &Form) -> Result<Vec<String>> {
        let has = |keyword| form.values_of(keyword).next().is_some();
        // A schema that lists properties and forgets its type means an object.
        if has("properties") && !has("type") {
            return Ok(self.object(grammar, form)?.into_iter().collect());
        }
        let mut alternatives = Vec::new();
        if form.allows_type("null") {
            alternatives.push(self.notation.null());
        }
        if form.allows_type("boolean") {
            alternatives.push(grammar.lexeme("/true|false/"));
        }
        if form.allows_type("integer") {
            alternatives.extend(json_number::number(grammar, &Numbers::of(form))?);
        }
        if form.allows_type("string") {
            alternatives.extend(self.string(grammar, form)?);
        }
        if form.allows_type("array") {
            alternatives.extend(self.array(grammar, form)?);
        }
        if form.allows_type("object") {
            alternatives.extend(self.object(grammar, form)?);
        }
        Ok(alternatives)
    }

    fn string(&self, grammar: &mut Grammar, form: &Form) -> Result<Option<String>> {
        let strings = Strings::of(form);
        match strings.is_empty(&[]) {
            Some(true) => Ok(None),
            Some(false) => self.notation.string(grammar, &strings).map(Some),
            None if self.is_strict() => Err(too_complex()),
            None => self.notation.string(grammar, &Strings::default()).map(Some),
        }
    }

    fn array(&mut self, grammar: &mut Grammar, form: &Form) -> Result<Option<String>> {
        let (least, mut most) = form.count_range("minItems", "maxItems");
        // The expression for each item of the prefix, and then the one for all later items.
        let mut items = Vec::new();
        while items.len() <= form.prefix_length() && most.is_none_or(|most| most > items.len() as u64) {
            self.spend(1)?;
            match self.all_of(grammar, &form.item(items.len()))? {
                Some(item) => items.push(item),
                None => most = Some(items.len() as u64),
            }
        }
        if most.is_some_and(|most| most < least) {
            return Ok(None);
        }
        let space = grammar.json_space();
        let Some((last, prefix)) = items.split_last() else {
            return Ok(Some(grammar.rule(&format!(r#""[" {space} "]""#))));
        };
        let (another, count) = (format!(r#"("," {space} {last} {space})"#), items.len() as u64);
        let more = repeated(&another, least.saturating_sub(count), most.map(|most| most - count));
        let mut body = format!(r#"{last} {space} {more} "]""#);
        if !prefix.is_empty() {
            // The state is the number of items so far. llguidance needs a rule to pass it on unchanged to itself.
            let (next, after_item) = (grammar.reserve(), grammar.reserve());
            let mut steps = vec![(body, format!("eq(_, {:#x})", prefix.len()))];
            for (index, item) in prefix.iter().enumerate() {
                steps.push((format!("{item} {space} {after_item}::incr(_)"), format!("eq(_, {index:#x})")));
            }
            grammar.define_with_state(&next, &steps);
            let endings =
                [(literal("]"), format!("ge(_, {least:#x})")), (format!(r#""," {space} {next}::_"#), ALWAYS.into())];
            grammar.define_with_state(&after_item, &endings);
            body = format!("{next}::0x0");
        }
        let bodies = if least == 0 { vec![body, literal("]")] } else { vec![body] };
        Ok(Some(grammar.rule(&format!(r#""[" {space} {}"#, one_of(&bodies)))))
    }

    fn object(&mut self, grammar: &mut Grammar, form: &Form) -> Result<Option<String>> {
        let (names, required) = (form.names(), form.required_names().collect::<HashSet<_>>());
        self.spend(names.len())?;
        let (least, most) = form.count_range("minProperties", "maxProperties");
        let required_count = required.len() as u64;
        if most.is_some_and(|most| most < least.max(required_count)) {
            return Ok(None);
        }
        let has_optional = most != Some(required_count);
        let mut properties = Properties::of(form);
        // The required ones go first, so that an object that cannot exist is found before another refers to it.
        let mut values = HashMap::new();
        for name in form.required_names() {
            let Some(value) = self.all_of(grammar, &properties.named(name))? else { return Ok(None) };
            values.insert(name, value);
        }
        let mut members = Vec::new();
        for name in &names {
            if let Some(value) = values.remove(name) {
                members.push(Member { key: self.notation.key(grammar, name), value, is_required: true });
            } else if has_optional && let Some(value) = self.all_of(grammar, &properties.named(name))? {
                members.push(Member { key: self.notation.key(grammar, name), value, is_required: false });
            }
        }
        let others = if has_optional { self.other_members(grammar, &properties, &names)? } else { Vec::new() };
        if others.is_empty() && (members.len() as u64) < least {
            return Ok(None);
        }

        let least_optional = least.saturating_sub(required_count);
        let can_exceed = |most: &u64| !others.is_empty() || *most < members.len() as u64;
        let most_optional = most.filter(can_exceed).map(|most| most - required_count);
        let counts = Object { members: &[], others: &others, least_optional, most_optional };
        if !self.is_strict() {
            // It is better not to insist on every property than to fix their order.
            for member in members.iter_mut().filter(|member| member.is_required).skip(counts.most_required()) {
                member.is_required = false;
            }
            if required.len() > counts.most_required() {
                return Ok(Object { members: &members, most_optional: None, ..counts }.in_any_order(grammar));
            }
        }
        let object = Object { members: &members, ..counts };
        if !object.is_counted() && (self.keeps_order || required.len() > object.most_required()) {
            return Ok(Some(object.in_order(grammar)));
        }
        object.in_any_order(grammar).map(Some).ok_or_else(too_complex)
    }

    /// The properties that an object may have beside the `named` ones.
    fn other_members(&mut self, grammar: &mut Grammar, properties: &Properties, named: &[&str]) -> Result<Vec<Member>> {
        let kinds = match properties.others(named) {
            Some(kinds) => kinds,
            None if self.is_strict() => return Err(too_complex()),
            None => vec![(Strings::default(), Vec::new())],
        };
        let mut members = Vec::new();
        for (names, subschemas) in kinds {
            if let Some(value) = self.all_of(grammar, &subschemas)? {
                members.push(Member {
                    key: self.notation.other_key(grammar, &names, named)?,
                    value,
                    is_required: false,
                });
            }
        }
        Ok(members)
    }
}

/// The names of the properties, if all of `forms` list the same ones and none of them speaks of others.
fn listed_names<'a>(forms: &[Form<'a>]) -> Option<Vec<&'a str>> {
    let names = forms.first()?.names();
    let distinct: HashSet<_> = names.iter().copied().collect();
    let lists_them = |form: &Form| {
        let has = |keyword| form.values_of(keyword).next().is_some();
        has("properties")
            && !["additionalProperties", "patternProperties", "const", "enum"].into_iter().any(has)
            && form.count_range("minProperties", "maxProperties").0 <= names.len() as u64
            && form.names().into_iter().collect::<HashSet<_>>() == distinct
    };
    forms.iter().all(lists_them).then_some(names)
}
