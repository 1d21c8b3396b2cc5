// Copies in the client that the gateway serves. npm runs this before it packs the folder.

import { copyFileSync } from "node:fs";

for (const name of ["towline.js", "towline.d.ts"]) {
  copyFileSync(`../../gateway/console/static/${name}`, name);
}
