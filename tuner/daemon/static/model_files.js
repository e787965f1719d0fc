// Tells the model from its weights among the chosen files.
//
// A model names its weight files by their paths, as in weights/part1.bin, but a browser gives a
// chosen file only its last name. So the paths are read from the model. Files that it does not
// name stay on the user's machine.

// In an ONNX file, each path follows these bytes and its own length.
const LOCATION_MARK = "\x0a\x08location\x12";
const CHUNK_BYTES = 1 << 24;
const MAX_PATH_BYTES = 4096;

const isOnnx = (file) => file.name.toLowerCase().endsWith(".onnx");
const pathOf = (file) => file.webkitRelativePath || file.name;
const lastName = (path) => path.split("/").at(-1);

// Protobuf writes a length in groups of seven bits. Two are enough for a path.
function textAfterLength(bytes) {
  const isLong = bytes[0] >= 128;
  const start = isLong ? 2 : 1;
  const length = isLong ? bytes[0] - 128 + 128 * bytes[1] : bytes[0];
  return new TextDecoder().decode(bytes.subarray(start, start + length));
}

async function weightPaths(model) {
  const paths = new Set();
  for (let start = 0; start < model.size; start += CHUNK_BYTES) {
    const bytes = new Uint8Array(await model.slice(start, start + CHUNK_BYTES + MAX_PATH_BYTES).arrayBuffer());
    const letterPerByte = new TextDecoder("latin1").decode(bytes);
    for (const { index } of letterPerByte.matchAll(LOCATION_MARK)) {
      if (index < CHUNK_BYTES) paths.add(textAfterLength(bytes.subarray(index + LOCATION_MARK.length)));
    }
  }
  return [...paths];
}

function modelAmong(files, folder) {
  const models = [files.filter(isOnnx), folder.filter(isOnnx), files].find((group) => group.length) ?? [];
  if (!models.length) throw new Error("Choose an ONNX file, a folder that has one, or a built-in model.");
  if (models.length > 1) {
    const names = models.slice(0, 5).map(pathOf).join(", ");
    throw new Error(`A job takes one model, but there are ${models.length}: ${names}. Choose one as the ONNX file.`);
  }
  return models[0];
}

// Null if there is none, which the daemon then reports.
function fileFor(path, paths, model, files) {
  const plain = path.replace(/^(\.\/)+/, "");
  const besideModel = pathOf(model).replace(/[^/]*$/, "") + plain;
  const hasOwnName = paths.filter((other) => lastName(other) === lastName(path)).length === 1;
  const bestFirst = [
    (file) => pathOf(file) === besideModel,
    (file) => `/${pathOf(file)}`.endsWith(`/${plain}`),
    (file) => hasOwnName && file.name === lastName(path),
  ];
  const found = bestFirst.map((fits) => files.filter(fits)).find((group) => group.length) ?? [];
  if (found.length > 1) {
    throw new Error(`Several files could be the model's ${path}: ${found.map(pathOf).join(", ")}. Choose the model's own folder.`);
  }
  return found[0] ?? null;
}

// Gives `{model, weights}`, where `weights` has a `[path, file]` for each.
export async function modelAndWeights(files, folder) {
  const model = modelAmong(files, folder);
  const others = [...files, ...folder].filter((file) => file !== model);
  const paths = others.length ? await weightPaths(model) : [];
  const weights = paths.map((path) => [path, fileFor(path, paths, model, others)]);
  return { model, weights: weights.filter(([, file]) => file) };
}
