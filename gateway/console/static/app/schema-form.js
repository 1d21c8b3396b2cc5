// Form fields made from a JSON Schema. The gateway does the validating, and says it best.

import { h, prose } from "./dom.js";

/** `read()` returns the parameters. An optional field that is left empty is left out. */
export function schemaForm({ properties = {}, required = [] }) {
  const fields = Object.entries(properties).map(([name, schema]) =>
    field(name, schema, required.includes(name)),
  );
  return {
    element: h(
      "div.fields",
      {},
      fields.map(({ element }) => element),
    ),
    read: () => Object.fromEntries(fields.map(({ name, read }) => [name, read()])),
  };
}

function field(name, declared, required) {
  const choices = (declared.anyOf ?? [declared]).filter(({ type }) => type !== "null");
  const schema = choices.length === 1 ? { ...declared, ...choices[0] } : declared;
  const { control, kind, parse } = controlFor(schema, required);
  control.name = name;
  const element = h(
    "label.field",
    { "data-kind": kind },
    h("span", {}, h("code", {}, name), h("small", {}, required ? `${kind}, required` : kind)),
    control,
    h("span.hint", {}, prose(schema.description)),
  );
  const read = () => {
    if (control.value === "" && !(required && kind === "text")) return undefined;
    try {
      return parse(control.value);
    } catch (error) {
      throw new SyntaxError(`${name} is not JSON. ${error.message}`);
    }
  };
  return { name, element, read };
}

function controlFor(schema, required) {
  const spell = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const placeholder = schema.default == null ? "" : spell(schema.default);
  const values = schema.enum ?? (schema.type === "boolean" ? [true, false] : null);
  if (values) {
    const control = h(
      "select",
      {},
      !required && h("option", { value: "" }, placeholder ? `default (${placeholder})` : "default"),
      values.map((value) => h("option", { value: JSON.stringify(value) }, spell(value))),
    );
    return { control, kind: "choice", parse: JSON.parse };
  }
  if (schema.type === "integer" || schema.type === "number") {
    const step = schema.type === "integer" ? 1 : "any";
    return {
      control: h("input", { type: "number", step, placeholder }),
      kind: "number",
      parse: Number,
    };
  }
  const control = h("textarea", { rows: 1, spellcheck: false, placeholder });
  if (schema.type === "string") return { control, kind: "text", parse: String };
  control.placeholder ||= JSON.stringify(outline(schema));
  return { control, kind: "JSON", parse: JSON.parse };
}

/** A value of the right shape, to show what a JSON field wants. */
function outline(schema) {
  if (schema.anyOf && !schema.type) return outline(schema.anyOf[0]);
  if (schema.type === "array") return [outline(schema.items ?? {})];
  if (schema.type === "object") {
    const names = schema.required?.length ? schema.required : Object.keys(schema.properties ?? {});
    return Object.fromEntries(
      names.map((name) => [name, outline(schema.properties?.[name] ?? {})]),
    );
  }
  return schema.enum?.[0] ?? { integer: 0, number: 0, boolean: false }[schema.type] ?? "…";
}
