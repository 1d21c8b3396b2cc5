import {
  Alert, Autocomplete, Button, Checkbox, Dialog, DialogActions, DialogTitle, FormControlLabel,
  MenuItem, Radio, RadioGroup, Slider, Stack, Switch, TextField,
} from "@mui/material";
import { useState } from "react";
import { createRoot } from "react-dom/client";

function SignUp() {
  const [asked, setAsked] = useState(null), [saved, setSaved] = useState(null);

  function ask(event) {
    event.preventDefault();
    setAsked([...new FormData(event.target).values()].join(", "));
  }

  function save() {
    setSaved(asked);
    setAsked(null);
  }

  return (
    <Stack component="form" spacing={2} sx={{ width: 400 }} onSubmit={ask}>
      <TextField name="name" label="Full name" required />
      <TextField name="email" label="Email" type="email" />
      <TextField name="plan" label="Plan" select defaultValue="Free">
        {["Free", "Team", "Company"].map((plan) => <MenuItem key={plan} value={plan}>{plan}</MenuItem>)}
      </TextField>
      <Autocomplete
        options={["Finland", "France", "Germany", "Portugal"]}
        renderInput={(params) => <TextField {...params} name="country" label="Country" />}
      />
      <RadioGroup name="billing" row defaultValue="monthly">
        <FormControlLabel value="monthly" control={<Radio />} label="Monthly" />
        <FormControlLabel value="yearly" control={<Radio />} label="Yearly" />
      </RadioGroup>
      <Slider aria-label="Seats" defaultValue={5} />
      <FormControlLabel control={<Switch name="news" value="news" />} label="Newsletter" />
      <FormControlLabel control={<Checkbox name="terms" value="agreed" />} label="I agree" />
      <Button type="submit" variant="contained">Create account</Button>
      {saved && <Alert>Saved: {saved}</Alert>}
      <Dialog open={asked !== null}>
        <DialogTitle>Are you sure?</DialogTitle>
        <DialogActions><Button onClick={save}>Confirm</Button></DialogActions>
      </Dialog>
    </Stack>
  );
}

createRoot(document.getElementById("root")).render(<SignUp />);
