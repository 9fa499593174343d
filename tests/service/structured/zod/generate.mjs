// Writes schemas.json: the JSON schemas that zod generates for everyday types. To run it, copy it to
// an empty folder, and there:
//   npm install zod@4 zod3@npm:zod@3 zod-to-json-schema && node generate.mjs > schemas.json
import * as z4 from "zod";
import { z as z3 } from "zod3";
import { zodToJsonSchema } from "zod-to-json-schema";

function inBoth(z) {
  const address = z.object({ street: z.string(), zip: z.string().regex(/^\d{5}(-\d{4})?$/) });
  const category = z.object({ name: z.string(), children: z.array(z.lazy(() => category)) });
  const json = z.lazy(() =>
    z.union([z.string(), z.number(), z.boolean(), z.null(), z.array(json), z.record(z.string(), json)]),
  );
  const filter = z.lazy(() =>
    z.discriminatedUnion("op", [
      z.object({ op: z.literal("not"), of: filter }),
      z.object({ op: z.literal("equals"), value: z.string() }),
    ]),
  );
  return {
    text: z.string().min(1).max(20).describe("A title"),
    email: z.string().email(),
    short_email: z.string().email().max(254),
    url: z.string().url(),
    uuid: z.string().uuid(),
    datetime: z.string().datetime(),
    local_datetime: z.string().datetime({ local: true }),
    date: z.string().date(),
    time: z.string().time(),
    duration: z.string().duration(),
    base64: z.string().base64(),
    emoji: z.string().emoji(),
    ulid: z.string().ulid(),
    affixes: z.string().startsWith("img/").endsWith("."),
    slug: z.string().regex(/^[a-z0-9]+(?:-[a-z0-9]+)*$/),
    handle: z.string().regex(/^[\w-.]+$/),
    password: z.string().min(8).regex(/^(?=.*\d)(?=.*[A-Z]).+$/),
    word: z.string().regex(/\bid\b/),
    integer: z.number().int(),
    port: z.number().int().positive().max(65535),
    price: z.number().nonnegative().multipleOf(0.25),
    probability: z.number().gt(0).lt(1),
    nanoseconds: z.number().min(1.7e18).max(1.8e18),
    choice: z.enum(["low", "high"]).default("low"),
    nullish: z.string().nullish(),
    optional_items: z.array(z.string().optional()),
    tags: z.array(z.string()).min(1).max(3),
    pair: z.tuple([z.string(), z.number()]),
    pair_and_rest: z.tuple([z.string()]).rest(z.boolean()),
    record: z.record(z.string(), z.number()),
    record_by_enum: z.record(z.enum(["en", "fr"]), z.string()),
    record_by_pattern: z.record(z.string().regex(/^[a-z]{2}$/), z.boolean()),
    record_by_uuid: z.record(z.string().uuid(), z.boolean()),
    record_by_length: z.record(z.string().min(1).max(4), z.boolean()),
    union: z.union([z.string(), z.number().int(), z.literal(true)]),
    tagged_union: z.discriminatedUnion("kind", [
      z.object({ kind: z.literal("circle").default("circle"), radius: z.number().optional() }),
      z.object({ kind: z.literal("square"), side: z.number() }),
    ]),
    intersection: z.intersection(z.object({ a: z.string() }), z.object({ b: z.number() })),
    reused: z.object({ home: address, work: address.optional() }),
    catchall: z.object({ id: z.string() }).catchall(z.number()),
    forbidden: z.object({ id: z.string(), old: z.never().optional() }),
    unknown: z.unknown(),
    category,
    json,
    filter,
  };
}

const only3 = {
  set: z3.set(z3.string()),
  map: z3.map(z3.string(), z3.number()),
  bigint: z3.bigint(),
  ip: z3.string().ip(),
};
const only4 = {
  ipv4: z4.ipv4(),
  ipv6: z4.ipv6(),
  cidr: z4.cidrv4(),
  hostname: z4.hostname(),
  phone: z4.e164(),
  jwt: z4.jwt(),
  float32: z4.float32(),
  float64: z4.float64(),
  template: z4.templateLiteral([z4.number().int(), z4.enum(["px", "em"])]),
  partial_record: z4.partialRecord(z4.enum(["en", "fr"]), z4.string()),
};

const lines = [];
const add = (name, schema) => lines.push(`${JSON.stringify(name)}: ${JSON.stringify(schema)}`);
for (const [name, value] of Object.entries({ ...inBoth(z3), ...only3 })) {
  add(`zod3 ${name}`, zodToJsonSchema(z3.object({ value })));
}
for (const [name, value] of Object.entries({ ...inBoth(z4), ...only4 })) {
  add(`zod4 ${name}`, z4.toJSONSchema(z4.object({ value }), { io: "input" }));
}
console.log(`{\n${lines.join(",\n")}\n}`);
